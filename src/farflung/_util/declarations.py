"""How a component declares its options. The flags, keywords, checks, merging and docs all follow from that."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, Field

from farflung._util.choices import Catalog, refuse_python_object
from farflung._util.validation import VALUE_RULES, annotations_of, checked
from farflung.errors import BadInputError, suggestion

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Need:
    """A condition for setting an option.

    Attributes:
        subjects: the other options, or the facts about the job such as `has_images`, one of which must pass `test`.
        message: follows the option's name in an error. Its first sentence also stands in the docs.
        applies_to: tells which values of the option itself have this need.
    """

    subjects: str
    message: str = "needs {subjects}. Set {subjects} too."
    test: Callable[[Any], object] = bool
    applies_to: Callable[[Any], bool] = lambda value: True

    @property
    def subject_names(self) -> list[str]:
        return self.subjects.split(" or ")

    def fails(self, known: Mapping[str, Any]) -> bool:
        """Whether every subject is known, and none passes the test."""
        return all(name in known and not self.test(known[name]) for name in self.subject_names)


@dataclasses.dataclass(frozen=True)
class BelongsTo:
    """Says that an option's value was chosen for another option, so that a later layer which sets that one resets it.

    It stands in an option's `belongs_to`, or in the `Annotated` type of a dotted option.

    Attributes:
        owner: the other option. For a dotted option, it is one of the same strategy, optimizer or the like.
        kind: sorts the owner's values, where only a change from one kind to another matters. It gets None for an owner
            that is not set. It may answer None, which means that the value holds for every kind.
    """

    owner: str
    kind: Callable[[Any], object] | None = None

    def is_reset(self, before: Any, after: Any) -> bool:
        """Whether the option is reset when a later layer sets its owner, from one value to the other."""
        if self.kind is None:
            return True
        old_kind = self.kind(before)
        new_kind = self.kind(after)
        return old_kind is not None and new_kind is not None and old_kind != new_kind


@dataclasses.dataclass(eq=False)
class Option:
    """The declaration of one option. It stands in a config's class body, whose annotation gives its type.

    Attributes:
        optional: None is accepted for the default, and is what the run records if the option was not given.
        unset: what happens without it, where no value can say that.
        flag: the command line and recipes take it, and not only Python.
        metavar: how the help shows its value, if the type does not tell.
        also_takes: a further type that its keyword takes, and that is converted to the declared one.
        catalog: the names that it takes, each of which has options of its own after a dot.
        check: refuses a likely mistake, with better advice than the type can give.
        needs: what must hold when it is set.
        excludes: the options that say the same in another way.
        belongs_to: the options that its value is chosen for.
        implies: the facts about the job that follow from a value, before anything is loaded.
        also_sets: the values of other options that a value stands for, where its layer leaves them out. None clears.
        resumable: it may change when a run resumes.
        per_host: it may differ between the hosts of a run.
        recorded: it is written to the run's config.
        reporting: it only changes how results are judged, so `report` takes it too.
        refused_by: the commands in which it would have no effect, and `why` if the command's usual reason is wrong.
        name, group: its name, and the config that holds it. That config fills them in.
    """

    default: Any
    help: str
    optional: bool = False
    unset: str | None = None
    flag: bool = True
    metavar: str | None = None
    also_takes: Any = None
    catalog: Catalog | None = None
    check: Callable[[Any], None] = lambda value: None
    needs: Sequence[Need] = ()
    excludes: Sequence[str] = ()
    belongs_to: Sequence[BelongsTo] = ()
    implies: Callable[[Any], dict[str, Any]] = lambda value: {}
    also_sets: Callable[[Any], dict[str, Any]] = lambda value: {}
    resumable: bool = False
    per_host: bool = False
    recorded: bool = True
    reporting: bool = False
    refused_by: Sequence[str] = ()
    why: str = ""
    name: str = ""
    group: type = object

    @property
    def annotation(self) -> Any:
        declared = annotations_of(self.group)[self.name]
        return declared | None if self.optional else declared

    @property
    def path(self) -> bool:
        """Whether it takes a path. There `~` is the home folder, and in a recipe `$NAME` comes from the environment."""
        return Path in get_args(self.annotation)

    def checked(self, value: Any, spelling: str | None = None) -> Any:
        """Converts a value to the option's type, or refuses it under that spelling of the option's name."""
        refuse_python_object(self.name, value)
        self.check(value)
        if self.catalog:
            value = self.catalog.as_name(value)
        value = checked(spelling or self.name, value, self.annotation)
        if self.path and isinstance(value, list):
            return [path.expanduser() for path in value]
        return value.expanduser() if isinstance(value, Path) else value


option: Callable[..., Any] = Option
resumable: Callable[..., Any] = functools.partial(Option, resumable=True)
per_host: Callable[..., Any] = functools.partial(Option, resumable=True, per_host=True)


class Config(BaseModel):
    """The checked options of one component. `model_fields_set` names those that were given.

    A subclass declares each field with `option`, `resumable` or `per_host`. The keywords of its class statement are
    shared by all of those declarations.

    Attributes:
        declared: the declarations by name, beginning with those of its bases.
    """

    model_config = ConfigDict(**VALUE_RULES, frozen=True, extra="forbid", defer_build=True)

    declared: ClassVar[dict[str, Option]] = {}

    def __init_subclass__(cls, needs: Sequence[Need] = (), **shared: Any) -> None:
        declared: dict[str, Option] = {}
        for base in cls.__bases__:
            declared |= getattr(base, "declared", {})
        for name, value in list(vars(cls).items()):
            if isinstance(value, Option):
                declared[name] = dataclasses.replace(value, needs=[*needs, *value.needs], **shared)
                # pydantic collects the fields after this method, and so finds an ordinary one.
                setattr(cls, name, Field(value.default, description=value.help))
        cls.declared = {name: dataclasses.replace(each, name=name, group=cls) for name, each in declared.items()}

    def __init__(self, /, **given: Any) -> None:
        """Takes Python values, or text as the command line gives it. A value that reads as None is not given."""
        values = {}
        for name, value in given.items():
            if name not in self.declared:
                raise BadInputError(f"There is no option {name}. {suggestion(name, self.declared)}")
            value = self.declared[name].checked(value)
            if value is not None:
                values[name] = value
        super().__init__(**values)
        self.check_together()

    def check_together(self) -> None:
        """Refuses values that contradict each other, where `needs` and `excludes` cannot say so."""
