from examples import character_model


def test_a_few_steps_beat_the_frequencies_of_letters(capsys):
    bits = character_model.main(["--steps", "25", "--prompt", "A class ", "--device", "cpu"])
    assert bits < 4.2  # those alone give 4.7
    assert len(capsys.readouterr().out.partition("A class ")[2]) == 301
