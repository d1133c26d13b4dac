"""gpuscope samples"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer


def samples(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to copy them into.")
    ] = Path("traces"),
) -> None:
    """Copy out the sample runs that the manual's examples use."""
    from gpuscope.samples import samples as bundled

    for name, folder in bundled().items():
        copy = output / name
        if copy.exists():
            print(f"{copy} exists, and is left as it is")
            continue
        output.mkdir(parents=True, exist_ok=True)
        # Half a sample would pass for a whole one the next time.
        with TemporaryDirectory(prefix=".", dir=output) as draft:
            whole = Path(draft, name)
            whole.mkdir()
            for file in folder.iterdir():
                shutil.copyfile(file, whole / file.name)
            whole.rename(copy)
        print(copy)
