import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# Whatever job or launcher the tests themselves run under must not leak into them.
for name in [name for name in os.environ if name.startswith(("ROUNDEL_CHECKPOINT", "ROUNDEL_JOB", "TORCHELASTIC_"))]:
    del os.environ[name]
os.environ.pop("WORLD_SIZE", None)
