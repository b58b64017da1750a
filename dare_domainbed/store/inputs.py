"""What a result was made from, as it was then. Later commands read this, and not the folder."""

import msgspec

from dare_domainbed.notices import abridged

# Each record repeats the names, and must stay far below the limit of a line.
MAX_NAMED_CLASSES = 10_000


class RecordedInputs(msgspec.Struct, frozen=True, omit_defaults=True):
    """The data, weights and code behind a result. What is empty is not known."""

    domains: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    """The rows of each domain."""
    classes: tuple[str, ...] = ()
    data: str = ""
    """A digest of every row and label, in order."""
    folder: str = ""
    """Where the user's own dataset lay."""
    network: str = ""
    """The `timm_backbone` with its path made absolute, if it names local weights."""
    weights: str = ""
    """A digest of those weights."""
    warnings: tuple[str, ...] = ()
    """What was said of the data."""
    code: str = ""
    """A digest of the code and the search space of an algorithm that is not upstream's."""
    code_is_the_checkouts: bool = False
    """Whether that algorithm is written in a fork's own files, and needs no plugin."""

    @property
    def identifies_data(self) -> bool:
        """Whether there is a digest of the data. A job of DomainBed alone records none."""
        return bool(self.data)

    def difference_from(self, before: "RecordedInputs") -> str:
        """Say how this data differs from other data."""
        if self.domains != before.domains:
            return f"the domains {abridged(self.domains)} in place of {abridged(before.domains)}"
        new_classes = sorted(set(self.classes) - set(before.classes))
        if before.classes and new_classes:
            return f"the new class(es) {abridged(new_classes)}"
        if before.sizes and self.sizes != before.sizes:
            return f"{abridged(self.sizes)} images in place of {abridged(before.sizes)}"
        return "other images or labels"


class FitSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the fit of a head went."""

    rows: int = 0
    converged: bool = True
    candidates: int = 0
    """How many the head fitted and chose among, on its training rows."""
    choice: str = ""
    """What it chose, in words."""
    warnings: tuple[str, ...] = ()
    revision: str = ""
    """That of the head's code."""
    recipe: int = 0
    """Which form of a built-in head's method fitted it. The first is 0."""
    could_rescale: bool = False
    """Whether it was fitted since heads have scaled up features of very small variance."""
    was_rescaled: bool = False


# Their keys in a record. DomainBed's script writes its own records, so there they are in `args`.
INPUTS = "dare_inputs"
FIT = "dare_fit"
