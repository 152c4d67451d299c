"""What a policy's signals are called: by the names that its logs gave them, or else by their places."""

from typing import NamedTuple

from sb3_neuroflow.networks.policy import MlpLiquidPolicy


class Names(NamedTuple):
    by_part: dict[str, list[str]]  # of each entry of each part that is not a picture
    actions: list[str]

    @property
    def observations(self) -> list[str]:
        return [name for names in self.by_part.values() for name in names]


def names_of(policy: MlpLiquidPolicy) -> Names:
    def named(key: str, size: int, given: list[str] | None) -> list[str]:
        return given or [f"{key}[{i}]" for i in range(size)]

    known, parts = policy.labels, policy.layout.parts
    return Names(
        {key: named(key, x.size, known.get(f"obs:{key}")) for key, x in parts.items() if not x.is_image},
        named("action", policy.actions.size, known.get("action")),
    )
