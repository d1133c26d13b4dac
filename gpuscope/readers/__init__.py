"""Trace files in, the model out. Every vendor and version quirk ends here.

`load` does everything on one machine. Its steps are public so that a cluster can share them out:
`list_files` and `group_stages` first, `read_group` on the workers, then `settle` and `with_rank`.
"""

from gpuscope.readers.files.listing import find_files, group_stages, list_files
from gpuscope.readers.job.claims import Claim
from gpuscope.readers.job.members import settle
from gpuscope.readers.job.ranks import assign_ranks
from gpuscope.readers.loading import (
    Reading,
    is_large,
    load,
    read_file,
    read_group,
    read_groups,
    read_job,
    with_rank,
)
from gpuscope.trace.run import Run

__all__ = [
    "Claim",
    "Reading",
    "Run",
    "assign_ranks",
    "find_files",
    "group_stages",
    "is_large",
    "list_files",
    "load",
    "read_file",
    "read_group",
    "read_groups",
    "read_job",
    "settle",
    "with_rank",
]
