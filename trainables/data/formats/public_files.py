"""Find the files of a public dataset that users have to download themselves."""

from trainables.data.files.downloads import DataNotDownloaded
from trainables.data.files.folders import Folder
from trainables.data.files.path_resolver import PathResolver


class PublicFiles:
    """The folder into which a public dataset was downloaded.

    `instructions` tells the user how to download it, and is shown whenever something is missing. `{folder}` in it is
    replaced by the path.
    """

    def __init__(self, path: str, resolver: PathResolver, instructions: str) -> None:
        local = None if path.startswith("s3://") else resolver.local(path)
        self._instructions = instructions.format(folder=local or path)
        if local is not None and not local.exists():
            raise self.missing_error(f"the folder {local} does not exist")
        self.folder: Folder = resolver.folder(path)

    def missing_error(self, problem: str) -> DataNotDownloaded:
        """Return an error that states the problem, followed by the download instructions."""
        return DataNotDownloaded(f"{problem}.\n{self._instructions}")

    def find(self, name: str) -> str | None:
        """Return the path of the file with this name, zipped or not. Of several, the least deeply nested is chosen."""
        accepted_names = (name.lower(), f"{name.lower()}.zip", f"{name.lower().rpartition('.')[0]}.zip")
        matching = [file for file in self.folder.files if file.rpartition("/")[2].lower() in accepted_names]
        return min(matching, key=lambda file: (file.count("/"), file.endswith(".zip")), default=None)

    def has_folder(self, name: str) -> bool:
        """Check whether any file lies in a subfolder with this name, at any depth."""
        return any(f"/{name}/" in f"/{file}" for file in self.folder.files)

    def require_image_folders(self, *names: str) -> Folder:
        """Return the dataset's folder, after checking that it has files in each of these subfolders."""
        if absent := [name for name in names if not self.has_folder(name)]:
            raise self.missing_error(f"{self.folder} has no images in {' or '.join(f'{name}/' for name in absent)}")
        return self.folder
