"""What a model that anyone can build remembers of its checkpoint."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Source:
    """The checkpoint's config as JSON. It changes no result, so it leaves models equal."""

    config: str = dataclasses.field(default="{}", compare=False)
