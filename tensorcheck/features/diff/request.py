"""What a diff is asked to do, by the command or from Python."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tensorcheck.core.errors import UsageError
from tensorcheck.policy import DIFF_MATCHES, DIFF_ORDERS, DiffPolicy, Tolerances, relative_limit
from tensorcheck.policy.file import read_diff_policy, renames_in
from tensorcheck.policy.flags import LookUp, SelectingFlags, Texts, check_limits, texts


@dataclass(frozen=True)
class Request(SelectingFlags):
    a: Any  # A path, or anything that holds arrays.
    b: Any  # The reference, in the same forms.
    _: KW_ONLY
    rtol: float | None = None
    atol: float | None = None
    max_rel_l2: float | str | None = None  # As 0.15, or "15%".
    match: str | None = None
    strip_prefix: Texts = ()
    rename: tuple[str, str] | Iterable[tuple[str, str]] | Mapping[str, str] = ()  # A regex, and its replacement.
    common: bool | None = None
    sort: str | None = None
    as_stored: bool = False

    def diff_policy(self) -> DiffPolicy:
        """Flags replace the settings of the policy file's [diff] table, and add to what it allows."""
        check_limits(rtol=self.rtol, atol=self.atol)
        if self.match not in (None, *DIFF_MATCHES):
            raise UsageError(f"match takes names or values, not '{self.match}'")
        max_rel_l2 = None if self.max_rel_l2 is None else relative_limit(self.max_rel_l2)
        if self.sort not in (None, *DIFF_ORDERS):
            raise UsageError(f"sort takes one of {', '.join(DIFF_ORDERS)}, not '{self.sort}'")
        path = self.policy_file
        policy = read_diff_policy(path, named=not isinstance(self.config, LookUp)) if path else DiffPolicy()
        pairs = list(self.rename.items() if isinstance(self.rename, Mapping) else self.rename)
        selection = self.selection(as_stored=self.as_stored).over(policy.selection)
        return policy._replace(
            flag_tolerances=Tolerances(self.rtol, self.atol, max_rel_l2),
            match=self.match or policy.match,
            prefixes=texts(self.strip_prefix) or policy.prefixes,
            renames=renames_in(pairs) or policy.renames,
            common=policy.common if self.common is None else self.common,
            order=self.sort or policy.order,
            strict=policy.strict if self.strict is None else self.strict,
            allow=[*policy.allow, *self.allow_rules],
            selection=selection._replace(read=selection.read._replace(keeps_settings=True)),
        )
