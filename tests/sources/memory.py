from gpupca.sources import open_source
from tests.memory import measure_peak_memory


def read_chunks(data, max_bytes, **options):
    """The chunks of `data` under the budget that gives chunks of `max_bytes`."""
    return open_source(data, memory=16 * max_bytes, **options).iter_chunks(max_bytes)


def measure_pass_memory(data, max_bytes, **options):
    """Peak bytes allocated to open `data` and read all its chunks, once the modules for that are imported."""
    read_chunks(data, max_bytes, **options)
    return measure_peak_memory(lambda: sum(1 for _ in read_chunks(data, max_bytes, **options)))[1]
