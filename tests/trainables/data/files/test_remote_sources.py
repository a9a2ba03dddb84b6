import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from analysis.errors import InputError
from tests.public_data import write_adience, write_kaggle
from tests.support import free_port, packed, write_image, write_npz


@pytest.fixture
def upload(aws):
    """Return a function that copies the working folder to s3://bucket/my study/ on a moto server."""
    client = aws.client("s3")
    client.create_bucket(Bucket="bucket")

    def copy():
        for path in Path().rglob("*.*"):
            if path.is_file() and path.parts[0] != "cache":
                client.upload_file(str(path), "bucket", f"my study/{path}")

    return copy


def test_every_format_is_the_same_dataset_from_s3(upload):
    write_kaggle(Path("kaggle"))
    write_adience(Path("adience"))
    write_npz("a.npz")
    for name in ("scans/0/a.png", "scans/1/b.png", "scans-old/2/c.png"):
        write_image(name)
    Path("labels.csv").write_text("image,label\n0/a,0\n1/b,1")
    upload()
    for kind, paths in {
        "kaggle_dr": {"path": "kaggle"},
        "adience": {"path": "adience/"},
        "npz": {"path": "a.npz"},
        "folder": {"path": "scans"},
        "table": {"path": "labels.csv", "images": "scans"},
    }.items():
        on_s3 = {key: f"s3://bucket/my study/{path}" for key, path in paths.items()}
        assert (
            packed({"format": kind, "size": 8} | on_s3).fingerprint
            == packed({"format": kind, "size": 8} | paths).fingerprint
        )


def test_parquet_shards_on_s3_keep_their_labels_and_parts(upload):
    Path("hub/data").mkdir(parents=True)
    shards = {"test-00000-of-00001": [0, 1], "train-00000-of-00002": [2, 3, 4], "train-00001-of-00002": [5]}
    for name, numbers in shards.items():
        cells = [{"bytes": write_image(f"h{n}.png").read_bytes(), "path": f"h{n}.png"} for n in numbers]
        pq.write_table(pa.table({"image": cells, "label": [n % 2 for n in numbers]}), f"hub/data/{name}.parquet")
    upload()
    on_s3, local = (
        packed({"format": "table", "size": 8, "path": path}) for path in ("s3://bucket/my study/hub/", "hub")
    )
    assert (on_s3.samples.labels.tolist(), on_s3.samples.parts) == ([0, 1] * 3, ["test"] * 2 + ["train"] * 4)
    assert on_s3.fingerprint == local.fingerprint


def test_a_changed_object_is_packed_again_and_a_missing_one_is_named(upload):
    fingerprints = set()
    for seed in (1, 2):
        write_npz("b.npz", seed=seed)
        upload()
        fingerprints.add(packed({"format": "npz", "path": "s3://bucket/my study/b.npz"}).fingerprint)
    assert len(fingerprints) == 2
    with pytest.raises(InputError, match=r"s3://bucket/c\.npz does not exist"):
        packed({"format": "npz", "path": "s3://bucket/c.npz"})
    with pytest.raises(InputError, match=r"cannot read s3://other/.*NoSuchBucket"):
        packed({"format": "folder", "path": "s3://other/scans"})


@pytest.fixture
def published():
    """Serve an .npz file from this machine over HTTP, and yield the dataset settings that point to it."""
    Path("site").mkdir()
    checksum = hashlib.md5(Path(write_npz("site/a.npz")).read_bytes()).hexdigest()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="site")) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {"format": "npz", "path": f"http://127.0.0.1:{server.server_port}/a.npz?download=1", "checksum": checksum}
        server.shutdown()


def test_a_url_is_downloaded_once(published):
    first = packed(published)
    assert first.fingerprint == packed({"format": "npz", "path": "site/a.npz"}).fingerprint
    Path("site/a.npz").unlink()
    assert packed(published).fingerprint == first.fingerprint


def test_a_download_with_another_checksum_is_not_kept(published):
    write_npz("site/a.npz", seed=5)
    with pytest.raises(InputError, match="does not have the checksum"):
        packed(published)
    assert not Path("cache").exists()


def test_a_failed_download_says_where_to_put_the_file_and_it_is_then_found_there(published):
    offline = published | {"path": f"http://127.0.0.1:{free_port()}/a.npz?download=1"}
    with pytest.raises(InputError, match=f"save it as {Path('a.npz').absolute()}"):
        packed(offline)
    Path("site/a.npz").rename("a.npz")
    assert len(packed(offline).samples) == 36
