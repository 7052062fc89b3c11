import re

from bench import tuning


def test_the_tuning_benchmark_reports_every_strategy_with_a_small_error(machine, capsys):
    tuning.main(["--values", "16384", "--widths", "24"])
    output = capsys.readouterr().out
    errors = [float(error) for error in re.findall(r"\((\de[+-]\d+)\)", output)]
    assert len(errors) == 2 * len(tuning.strategy_selection.STRATEGIES) - 1 and max(errors) < 1e-5
    assert "upload, by gpupca" in output and "eigh on the device" in output
