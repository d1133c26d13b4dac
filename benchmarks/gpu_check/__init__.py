"""Every GPU-only test and benchmark, for a machine that is offline and at hand for minutes.

It imports only the standard library, since it is what makes gpuscope importable there.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
