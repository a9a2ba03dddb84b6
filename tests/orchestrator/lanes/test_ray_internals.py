"""These tests fail if an upgrade of Ray drops something private that ordsweep relies on."""

from pathlib import Path

import ray

from orchestrator.lanes import ray_internals


def test_ray_still_knows_every_setting_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    settings = {*ray_internals.ray_environment(tmp_path, embedded=True), ray_internals.CLUSTER_FILE_ON_HEAD}
    settings -= {"HOME", "PYTHONUSERBASE", *ray_internals.worker_environment()}
    settings -= {"RAY_worker_niceness", "RAY_preload_python_modules"}  # These are read by native code.
    for path in Path(ray.__file__).parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8", errors="replace")
        settings = {name for name in settings if name not in source}
    assert settings == set()


def test_the_callback_overrides_a_hook_of_ray_train_and_still_works_after_pickling():
    callback = ray_internals.before_each_start_of_workers(Path("called").touch)
    (hook,) = (name for name in vars(type(callback)) if not name.startswith("_"))
    assert hasattr(type(callback).__base__, hook)
    getattr(ray.cloudpickle.loads(ray.cloudpickle.dumps(callback)), hook)(None)
    assert Path("called").exists()
