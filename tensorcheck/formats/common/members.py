"""The members of an archive that its format gives no meaning."""

from tensorcheck.core.tensor import TensorFile
from tensorcheck.formats.common import contents
from tensorcheck.storage.stores import Region


def account_for(file: TensorFile, name: str, region: Region, what: str = "") -> None:
    """`what` is how the report lists it, if it holds no numbers."""
    head = region.read(0, contents.HEAD_BYTES)
    if contents.suspicion(name, region, head):
        file.pass_over(name, "it may hold numbers, but is no part of its format. Scan it as a file of its own")
    else:
        file.skip(name, what)
