from hypothesis import given
from hypothesis import strategies as st

from hf_cflat.formats.edits import ClassEdit, list_classes_by_task, relabel_accuracies
from hf_cflat.formats.results import TaskSummary


@given(st.data())
def test_accuracies_follow_their_class_through_any_edits(data):
    """A class's accuracy is always its serial number, and a merge makes a class with a new one."""
    serials, first_tasks, tasks, rows = {}, {}, [], []
    for index in range(data.draw(st.integers(1, 7))):
        if serials and data.draw(st.booleans()):
            targets = st.sampled_from([None, f"x{index}", f"y{index}"])
            new_names = data.draw(st.dictionaries(st.sampled_from(list(serials)), targets, min_size=1))
            previous_serials, serials = serials, {}
            for name, serial in previous_serials.items():
                target = new_names.get(name, name)
                if target:
                    first_tasks.setdefault(target, first_tasks[name])
                    serials[target] = 1000 * index + serial + 0.5 if target in serials else serial
            tasks.append(TaskSummary(class_names=[], edit=ClassEdit(new_names=new_names)))
            assert tasks[-1].edit.dropped_class_count == len(previous_serials) - len(serials)
        else:
            added = {f"{index}-{offset}": 10.0 * index + offset for offset in range(data.draw(st.integers(0, 3)))}
            serials, first_tasks = serials | added, first_tasks | dict.fromkeys(added, index)
            tasks.append(TaskSummary(class_names=list(added)))
        rows.append(list(serials.values()))

    expected_names = [[name for name in serials if first_tasks[name] == index] for index in range(len(tasks))]
    assert list_classes_by_task(tasks) == expected_names
    for index, actual in enumerate(relabel_accuracies(tasks, rows)):
        existing = [serial for name, serial in serials.items() if first_tasks[name] <= index]
        assert actual == [serial if serial in rows[index] else None for serial in existing]
