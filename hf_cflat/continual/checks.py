"""Early validation of the upstream training arguments that a continual run cannot use, or reads only later."""

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations, get_reporting_integration_callbacks

from hf_cflat.errors import InputError, wrap_errors
from hf_cflat.optim import RULES
from hf_cflat.optim.momentum_perturbation import check_first_moment
from hf_cflat.trainer.config import get_rule_config
from hf_cflat.validation import check_choice

# The only valid value of each, and the reason.
INAPPLICABLE_ARGUMENTS = {
    "eval_strategy": ("no", "The learner evaluates after every task."),
    "eval_on_start": (False, "The learner evaluates after every task."),
    "load_best_model_at_end": (False, "Each task keeps its last weights, so nothing is selected by test accuracy."),
    "resume_from_checkpoint": (None, "The same command resumes automatically."),
    "save_only_model": (False, "Checkpoints inside a task exist only to be resumed."),
    "auto_find_batch_size": (False, "Lower per_device_train_batch_size and raise gradient_accumulation_steps."),
    "train_sampling_strategy": ("random", "Every epoch is shuffled."),
    "ignore_data_skip": (False, "A resumed task continues with the next batch, at no cost."),
    "save_on_each_node": (False, "The machines share output_dir, and the first one saves."),
    "hub_revision": (None, "Tasks are pushed to the main branch, and each gets a tag."),
    "bf16_full_eval": (False, "Weights stay in fp32, and bf16 covers evaluation too."),
    "fp16_full_eval": (False, "Weights stay in fp32, and fp16 covers evaluation too."),
}
_INTEGRATION_ERRORS = (ValueError, TypeError, RuntimeError, ImportError)


def check_applicable_arguments(args: TrainingArguments) -> None:
    """Raise `InputError` for an argument that a continual run would ignore.

    Args:
        args: The arguments to check.
    """
    for name, (default, reason) in INAPPLICABLE_ARGUMENTS.items():
        if getattr(args, name) != default:
            raise InputError(f"{name} does not apply to a continual run, so omit it. {reason}")
    if args.save_strategy == "best":
        raise InputError("save_strategy='best' needs evaluation inside a task. Use steps or epoch.")
    if args.max_steps == 0:
        raise InputError("max_steps=0 would train nothing. Use 1 or more, or omit it.")


def check_integrations(args: TrainingArguments) -> None:
    """Raise `InputError` unless the loggers, the optimizer and the scheduler can be built.

    Args:
        args: The resolved arguments.
    """
    with wrap_errors("Cannot use report_to", "Install that logger, or name another.", *_INTEGRATION_ERRORS):
        get_reporting_integration_callbacks(args.report_to)
        missing_loggers = set(args.report_to or ()) - set(get_available_reporting_integrations())
        if missing_loggers:
            raise ImportError(f"{min(missing_loggers)} is not installed")
    if args.optim == "sgd" and args.optim_args:  # The upstream Trainer ignores unknown options of SGD.
        for option in args.optim_args.replace(" ", "").split(","):
            check_choice("optim_args", option.partition("=")[0], ("momentum", "dampening", "nesterov"))
    fix = "Write them as name=value,name=value."
    with wrap_errors("Cannot use optim with these optim_args", fix, *_INTEGRATION_ERRORS):
        optimizer_class, options = Trainer.get_optimizer_cls_and_kwargs(args)
        optimizer = optimizer_class([torch.zeros(1, requires_grad=True)], **options | {"lr": 1e-3})
    if RULES[get_rule_config(args).rule].uses_momentum:
        check_first_moment(optimizer)
    with wrap_errors("Cannot use lr_scheduler_type", "Correct it, or its lr_scheduler_kwargs.", *_INTEGRATION_ERRORS):
        get_scheduler(args.lr_scheduler_type, optimizer, 0, 1, args.lr_scheduler_kwargs)  # type: ignore[arg-type]
