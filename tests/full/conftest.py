from tests.support.quick_starts import spare_the_cores  # noqa: F401
