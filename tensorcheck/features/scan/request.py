"""What a scan is asked to do, by the command or from Python."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tensorcheck.core import words
from tensorcheck.core.errors import UsageError
from tensorcheck.policy import FORBIDDABLE, Policy, PolicyRule
from tensorcheck.policy.flags import LookUp, Path, SelectingFlags, Texts, check_limits, conditions, texts


@dataclass(frozen=True)
class Request(SelectingFlags):
    """What `scan` is asked to do."""

    source: Any  # Paths, or anything that holds arrays.
    _: KW_ONLY
    assert_: Texts = ()
    max_global_norm: float | None = None
    forbid: Texts = ()
    allow_fill: bool | None = None
    fixed_mask: Texts = ()
    baseline: Path | None = None
    staged: bool = False
    as_stored: bool = False
    by: str | int | None = None
    detail: bool = False
    # Only a JSON report shows the positions of bad values, and finding them costs a further read.
    records_positions: bool = True

    def policy(self) -> Policy:
        """Flags replace the policy file's settings, and add to its rules."""
        check_limits(max_global_norm=self.max_global_norm)
        policy = Policy()
        if path := self.policy_file:
            from tensorcheck.policy.file import read_policy

            policy = read_policy(path)
        settings: dict[str, Any] = {
            "max_global_norm": self.max_global_norm,
            "allow_fill": self.allow_fill,
            "strict": self.strict,
        }
        has_source = self.source is not LookUp.PATHS_OF_THE_POLICY
        selection = self.selection(as_stored=self.as_stored)._replace(staged=self.staged and has_source)
        return policy._replace(
            rules=[*policy.rules, *self.allow_rules, *self._rules_from_flags()],
            paths=() if has_source else policy.paths,
            selection=selection.over(policy.selection),
            is_norm_from_flag=self.max_global_norm is not None,
            records_positions=self.records_positions or self.baseline is not None,
            **{name: value for name, value in settings.items() if value is not None},
        )

    def _rules_from_flags(self) -> list[PolicyRule]:
        asserted, forbidden = conditions(self.assert_), texts(self.forbid)
        if unknown := [each for each in forbidden if each not in FORBIDDABLE]:
            raise UsageError(f"forbid takes {words.listing(FORBIDDABLE, last='or')}, not '{unknown[0]}'")
        rules = [PolicyRule(conditions=asserted, forbid=forbidden)] if asserted or forbidden else []
        for pattern in texts(self.fixed_mask):
            rules.append(PolicyRule(tensors=[pattern], fixed_mask=True, label=f"--fixed-mask {pattern}"))
        return rules
