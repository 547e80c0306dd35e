"""One progress bar for all tasks of a run."""

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

_BAR_FORMAT = "{desc} |{bar}| {elapsed} elapsed, {remaining} remaining{postfix}"


class RunProgress(TrainerCallback):
    """Counts training steps. The estimate assumes that the remaining tasks are as long as the current one.

    Args:
        task_index: The first task to learn.
        num_tasks: The number of tasks, including finished ones.
        disable: Whether to hide the bar.
    """

    def __init__(self, task_index: int, num_tasks: int, disable: bool) -> None:
        self.num_tasks = num_tasks
        self.task_index = min(task_index, num_tasks - 1)
        self.bar = tqdm(total=1, bar_format=_BAR_FORMAT, disable=disable, smoothing=0, dynamic_ncols=True)
        self.show_activity("starting", refresh=False)

    def show_activity(self, activity: str, refresh: bool = True) -> None:
        """Set the text after the task's number.

        Args:
            activity: What the run is doing.
            refresh: Whether to redraw now, and not with the next step.
        """
        self.bar.set_description_str(f"Task {self.task_index + 1}/{self.num_tasks}, {activity}", refresh=refresh)

    def end_task(self, has_trained: bool) -> None:
        """Account for a finished task.

        Args:
            has_trained: Whether it had training steps. If not, it counts as one.
        """
        if not has_trained:
            self.bar.total = self.bar.n + self.num_tasks - self.task_index
            self.bar.update()

    def close(self) -> None:
        """Close the bar."""
        self.bar.close()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.bar.total = self.bar.n + state.max_steps * (self.num_tasks - self.task_index) - state.global_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.show_activity(f"step {state.global_step}/{state.max_steps}", refresh=False)
        self.bar.update()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if "loss" in state.log_history[-1]:
            self.bar.set_postfix_str(f"loss {state.log_history[-1]['loss']:.3f}", refresh=False)
