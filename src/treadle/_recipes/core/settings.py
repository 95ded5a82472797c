"""The settings that every recipe has. Each description is the line that `--help` and the manual show."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from treadle._formats.tables import codec_name
from treadle._run.folds import MAX_FOLDS
from treadle.errors import SettingError

OnResume = Literal["fixed", "on request", "free"]

_LIMITS = ("ge", "gt", "le", "lt")


def setting(default: Any, description: str, on_resume: OnResume = "on request", **limits: Any) -> Any:
    """Return a field for a subclass of `Settings`, as in `width: int = setting(64, "Its size.", "fixed", ge=1)`.

    Args:
        default: the value when the user gives none.
        description: the line that `treadle train --help` shows.
        on_resume: whether a resume may change it. `"fixed"`: never, as for the model's shape. `"on request"`: when it
            is given to `treadle resume`, which records the change. `"free"`: always, as it does not shape the result.
        limits: further arguments of pydantic's `Field`, such as `ge=1`.
    """
    if on_resume not in get_args(OnResume):
        raise SettingError(f"on_resume={on_resume!r} is unknown. Choose from {get_args(OnResume)}.")
    return Field(default, description=description, json_schema_extra={"on_resume": on_resume}, **limits)


def inherited(settings_class: type[BaseModel], key: str, default: Any) -> Any:
    """Return a base class's setting with another default, and with the same description and limits.

    Args:
        settings_class: the class that defines the setting.
        key: the setting's name.
        default: the new default.
    """
    field = settings_class.model_fields[key]
    limits = {name: getattr(limit, name) for limit in field.metadata for name in _LIMITS if hasattr(limit, name)}
    return Field(default, description=field.description, json_schema_extra=field.json_schema_extra, **limits)


class Settings(BaseModel):
    """The settings of every recipe: the optimizer, the schedule, the split and the machine.

    It is a frozen pydantic model whose arguments are its fields. Users give them as `key=value`, or in a YAML file. To
    add settings, subclass it with fields made by `setting`, and name the subclass as your recipe's `Settings`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    FOR_SCORING: ClassVar[frozenset[str]] = frozenset({"batch_size", "copies", "spelling"})
    """What `evaluate` and `predict` may change, besides the free settings."""
    OF_ITS_DATA: ClassVar[tuple[str, ...]] = ()
    """The settings that describe the run's own data. For other data they are dropped, unless they are given again."""

    init_from: str | None = setting(None, "Start from a run's best weights, or a .safetensors file.", "fixed")
    from_checkpoint: str | None = setting(
        None, "Branch from a run or a checkpoint, with its optimizer, step and settings.", "fixed"
    )
    init: Literal["default", "kaiming", "xavier"] = setting(
        "default", "The weight initialisation of untrained layers.", "fixed"
    )

    encoding: str | None = setting(None, "The encoding of text files that are not Unicode, such as cp1251.", "free")
    spelling: Literal["auto", "merge", "exact"] = setting(
        "auto", "Which spellings of a label or id are one: merge also joins a and A, exact none.", "fixed"
    )
    split_names: Literal["auto", "any"] = setting(
        "auto", "With any, a name such as test_cohort is a split; with auto, only beside other splits.", "fixed"
    )

    epochs: int = setting(8, "The number of passes over the training data.", "free", ge=1)
    steps_per_epoch: int | None = setting(
        None, "End each epoch after this many steps; the next goes on in the data.", "fixed", ge=1
    )
    max_time: int | str | None = setting(None, "Save and pause when the command has run this long, such as 2h.", "free")
    batch_size: int = setting(16, "Samples in one update, over all processes.", "fixed", ge=1)
    optimizer: Literal["adamw", "adam", "sgd", "rmsprop"] = setting(
        "adamw", "The optimizer; sgd has Nesterov momentum.", "fixed"
    )
    lr: float = setting(5e-3, "The peak learning rate; with a backbone, that of the head.", gt=0)
    momentum: float = setting(0.9, "The momentum, or Adam's first beta.", ge=0, lt=1)
    weight_decay: float = setting(0.01, "The weight decay of all parameters but biases and norms.", ge=0)
    schedule: Literal["cosine", "one_cycle", "polynomial", "milestones", "plateau", "wsd", "constant"] = setting(
        "cosine", "The learning rate schedule."
    )
    warmup: float = setting(0.1, "The share of the run over which the learning rate warms up.", ge=0, le=1)
    warmup_epochs: float | None = setting(None, "The length of the warm-up in epochs, in place of warmup.", ge=0)
    cooldown: float = setting(0.2, "The last share of the run, over which wsd lowers the learning rate.", ge=0, le=1)
    milestones: tuple[float, ...] = setting(
        (0.6, 0.85), "Shares of the run, or epochs, at which the learning rate drops tenfold."
    )
    extend: Literal["stretch", "keep"] | None = setting(None, "What the schedule does when epochs has changed.", "free")
    clip: float | None = setting(None, "Gradient clipping: the largest norm of the gradient.", gt=0)
    ema: float | None = setting(
        None, "The decay of an EMA of the weights, whose score then picks the best ones.", gt=0, lt=1
    )
    skip_nonfinite: int = setting(0, "Skip up to this many steps whose loss or gradient is not finite.", "free", ge=0)

    monitor: str = setting(
        "loss", "The validation score that picks the best weights; auto is the first reported.", "fixed"
    )
    patience: int | None = setting(
        None, "Early stopping: stop after this many validations without a better score.", ge=1
    )
    validate_every: int = setting(1, "Validate after this many epochs, and at the end.", ge=1)
    validation_steps: int | None = setting(
        None, "Validate on only this many batches, from all over the split. Final scores use all of it.", ge=1
    )
    train_metrics: bool = setting(True, "Compute the metrics for training too, and not only for validation.")
    val_share: float = setting(0.1, "The share held out, if the data has no validation split.", "fixed", gt=0, lt=1)
    seed: int = setting(0, "Decides the split, the initial weights, the order and the augmentation.", "fixed", ge=0)
    split_seed: int | None = setting(None, "Decides the split in place of seed.", "fixed", ge=0)
    folds: int | None = setting(None, "Cross-validation: train this many folds.", "fixed", ge=2, le=MAX_FOLDS)
    fold: int | None = setting(None, "Train only this one of the folds, as an ordinary run.", "fixed", ge=1)
    copies: Literal["near", "exact", "ignore"] = setting(
        "near", "Which copies of a sample are kept out of other splits: near ones too, exact ones, or none.", "fixed"
    )
    shared_groups: bool = setting(False, "Allow your own split to have a group in training and in scoring.", "fixed")

    device: str = setting("auto", "cpu, cuda, cuda:1 or mps.", "free")
    devices: int = setting(1, "Processes to start with torchrun, one per GPU.", "free", ge=1)
    parallel: Literal["ddp", "fsdp", "hsdp"] = setting(
        "ddp", "Replicate the model, shard it, or shard it within each node.", "free"
    )
    invariant: bool = setting(False, "The same bits on any number of devices. It needs micro_batch.", "free")
    sync_batchnorm: bool = setting(False, "Share BatchNorm's statistics between GPUs.", "free")
    compile: bool | Literal["graphs"] = setting(False, "Use torch.compile; graphs adds CUDA graphs.", "free")
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = setting(
        "fp32", "The number format; auto is bf16 mixed precision where the processor has it, and else fp32.", "free"
    )
    deterministic: bool = setting(True, "false gives up exact resumes on a GPU for its fastest kernels.", "free")
    micro_batch: int | None = setting(
        None, "Gradient accumulation: the most samples in one forward pass.", "free", ge=1
    )
    halve_on_oom: bool = setting(False, "Halve the micro-batch and go on when the GPU runs out of memory.", "free")
    workers: int | None = setting(
        None, "DataLoader workers; by default none on a CPU, and for a GPU the spare cores, up to 14.", "free", ge=0
    )
    checkpoint_every: int | str | None = setting(
        "30s", "How often to save: in steps (200), epochs (2epochs) or time (5min); or none.", "free"
    )
    pin_every: int | str | None = setting(
        None, "Keep a checkpoint for good every so many steps or epochs, to branch from.", "free"
    )
    profile: bool = setting(False, "Record a profiler trace of five steps, as profile.json in the run.", "free")
    mlflow: str | None = setting(None, "Also log to this MLflow experiment, at MLFLOW_TRACKING_URI.", "free")
    wandb: str | None = setting(None, "Also log to this Weights & Biases project.", "free")

    @field_validator("*", mode="before")
    @classmethod
    def _accept_plain_spellings(cls, value: object, info: ValidationInfo) -> object:
        """Read `none` as None and `a,b` as a tuple, and keep `true` from passing for the number 1."""
        field = cls.model_fields[info.field_name or ""]
        if isinstance(value, bool) and bool not in (field.annotation, *get_args(field.annotation)):
            raise ValueError("true and false do not fit here")
        takes_none = field.default is None or info.field_name == "checkpoint_every"
        if isinstance(value, str) and value.lower() == "none" and takes_none:
            return None
        origins = {get_origin(annotation) for annotation in (field.annotation, *get_args(field.annotation))}
        if tuple in origins and isinstance(value, (str, int, float)):
            return [part.strip() for part in str(value).split(",")]
        return value

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        return name and codec_name(name)

    @model_validator(mode="after")
    def _has_the_checkpoints_it_needs(self) -> Self:
        for key in ("max_time", "pin_every"):
            if self.checkpoint_every is None and getattr(self, key) is not None:
                raise ValueError(f"checkpoint_every=none saves no checkpoints, so it needs {key}=none")
        return self

    @model_validator(mode="after")
    def _fold_is_one_of_the_folds(self) -> Self:
        if self.fold and self.fold > (self.folds or 0):
            raise ValueError(f"fold={self.fold} needs folds={max(self.fold, 2)} or more")
        return self

    @classmethod
    def defaults_for(cls, data: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the defaults that depend on the data, or on other settings.

        Args:
            data: the data, as the command names it.
            given: the settings that the user gave, before they are validated.
        """
        return {}


def on_resume_of(settings: Settings | type[Settings], key: str) -> OnResume:
    """Return whether a resume may change a setting: the `on_resume` that `setting` was given."""
    settings_class = settings if isinstance(settings, type) else type(settings)
    extra: Any = settings_class.model_fields[key].json_schema_extra or {}
    return extra.get("on_resume", "on request")


def shaping_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that shape the result, which a resume compares with its checkpoint's.

    `from_checkpoint` is not among them: a branch that changes nothing else is its parent's run.
    """
    values = settings.model_dump(exclude={"from_checkpoint"})
    return {key: value for key, value in values.items() if on_resume_of(settings, key) != "free"}


def monitored_score(settings: Settings) -> str:
    """Return the full name of the score that picks the best weights, such as `val/loss`."""
    set_name = "val_ema" if settings.ema else "val"
    return f"{set_name}/{settings.monitor.removeprefix('val/')}"
