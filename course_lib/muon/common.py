"""What both twins offer their caller, beyond what every optimizer does."""

from course_lib.muon.rule import MuonRule
from course_lib.optimizers.engine.engine import Engine


class ShowsUpdates(Engine):
    def updates(self) -> dict[str, str]:
        """For each trainable parameter, by name, "Muon" or "AdamW". It sends nothing."""
        first = self._replicas[0]
        assert isinstance(first.rule, MuonRule)
        return {first.names[index]: update for index, update in sorted(first.rule.updates.items())}

    def __repr__(self) -> str:
        updates, text = self.updates(), super().__repr__().removesuffix(")")
        for update in ("Muon", "AdamW"):
            names = [name for name, own in updates.items() if own == update]
            text += f"Parameters that take {update}\n" + "".join(f"    {name}\n" for name in names)
        return text + ")"
