import shutil

from hal.storage.hashing import compute_source_digest


def test_installed_source_keeps_its_digest_when_an_image_is_unpacked(tmp_path):
    package, digest = tmp_path / "site-packages" / "acme", compute_source_digest.__wrapped__
    package.mkdir(parents=True)
    (package / "code.py").write_text("x = 1")
    before = digest(package)
    package.rename(tmp_path / "layer")
    shutil.copytree(tmp_path / "layer", package)
    assert digest(package) == before
    (package / "code.py").write_text("x = 22")
    assert digest(package) != before
