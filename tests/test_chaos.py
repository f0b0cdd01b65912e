from chaos import FAULTS, Chaos


def test_faults_of_every_kind_lose_and_double_nothing(idle_team, kafka, postgres):
    chaos = Chaos(idle_team, kafka, postgres, exchanges=1500, edges=4, seed=7)
    assert not chaos.run(faults=7)
    assert set(chaos.happened) == set(FAULTS)
