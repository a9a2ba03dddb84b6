"""Find the files of a public dataset that its user must download."""

from analysis.errors import InputError
from trainables.data.files.downloads import DataNotDownloaded
from trainables.data.files.folders import Folder
from trainables.data.files.path_resolver import PathResolver


class PublicFiles:
    def __init__(self, path: str, resolver: PathResolver, instructions: str) -> None:
        local = None if path.startswith("s3://") else resolver.local(path)
        self._instructions = instructions.format(folder=local or path)
        if local is not None and not local.exists():
            raise self.missing(f"the folder {local} does not exist")
        self.folder: Folder = resolver.folder(path)

    def missing(self, what: str) -> InputError:
        return DataNotDownloaded(f"{what}.\n{self._instructions}")

    def find(self, name: str) -> str | None:
        """The file of that name nearest the top, zipped or not."""
        wanted = (name.lower(), f"{name.lower()}.zip", f"{name.lower().rpartition('.')[0]}.zip")
        found = [file for file in self.folder.files if file.rpartition("/")[2].lower() in wanted]
        return min(found, key=lambda file: (file.count("/"), file.endswith(".zip")), default=None)

    def has_folder(self, name: str) -> bool:
        return any(f"/{name}/" in f"/{file}" for file in self.folder.files)

    def with_images_in(self, *names: str) -> Folder:
        if absent := [name for name in names if not self.has_folder(name)]:
            raise self.missing(f"{self.folder} has no images in {' or '.join(f'{name}/' for name in absent)}")
        return self.folder
