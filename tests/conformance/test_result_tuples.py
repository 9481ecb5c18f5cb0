"""The result tuples behave as plain named tuples of their released fields, whatever fields they gain."""

import collections
import copy
import json
import pickle

import anekit
import numpy as np
import pytest

from command import FIXTURES, attempt

RELEASED = {
    anekit.Port: ("anekit._model", "name dtype shape"),
    anekit.HostOp: ("anekit._model", "name op reason"),
    anekit.Finding: ("anekit._reports", "rule severity chip name message fix"),
    anekit.Divergence: ("anekit._reports", "name op cause message fix"),
}
REFUSED = FIXTURES / "plans/refused.mil"


@pytest.fixture(scope="module")
def results():
    """One of each, as the package makes them."""
    model = anekit.load(FIXTURES / "plans/graph.mil", device="sim")
    graph = anekit.Graph()
    x = graph.input("x", (1, 1, 1, 64), np.float16)
    graph.output("y", x * x)
    verification = anekit.verify(graph, {"x": np.full(x.shape, 300)}, as_is=True, device="sim")
    finding = anekit.check(REFUSED, as_is=True).findings[0]
    found = [model.inputs[0], model.plan.host_ops[0], finding, verification.first_divergence]
    return {type(result): result for result in found}


@pytest.fixture(params=RELEASED, ids=lambda kind: kind.__name__)
def result(request, results):
    return results[request.param]


def plain_twin(result):
    names = RELEASED[type(result)][1].split()
    return collections.namedtuple(type(result).__name__, names)(*(getattr(result, name) for name in names))


def test_it_unpacks_indexes_and_compares_as_a_plain_named_tuple(result):
    twin = plain_twin(result)
    assert [*result] == [*twin] and len(result) == len(twin)
    assert (result[0], result[-1], result[1:]) == (twin[0], twin[-1], twin[1:])
    assert result == twin == tuple(twin) and hash(result) == hash(twin) and result <= twin
    assert result == type(result)(*twin) == type(result)(**twin._asdict()) == type(result)._make(twin)
    assert (result._fields, result.__match_args__) == (twin._fields, twin.__match_args__)
    assert (repr(result), result._asdict()) == (repr(twin), twin._asdict())
    assert result._replace(name="other") == twin._replace(name="other")
    with pytest.raises(ValueError, match="colour"):
        result._replace(colour="red")


def test_it_is_read_only(result):
    for name in ("name", "line", "colour"):
        with pytest.raises(AttributeError):
            setattr(result, name, 1)
        with pytest.raises(AttributeError):
            delattr(result, name)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickles_and_copies_keep_every_field(result, protocol):
    for again in (pickle.loads(pickle.dumps(result, protocol)), copy.deepcopy(result), result._replace()):
        assert type(again) is type(result) and again == result and vars(again) == vars(result)


def test_a_pickle_of_the_release_loads(result):
    # The release wrote the class's name, a tuple of the values, and the opcode NEWOBJ.
    module = RELEASED[type(result)][0]
    name = f"c{module}\n{type(result).__name__}\n".encode()
    values = pickle.dumps(tuple(result), 2).removeprefix(b"\x80\x02").removesuffix(pickle.STOP)
    loaded = pickle.loads(b"\x80\x02" + name + values + pickle.NEWOBJ + pickle.STOP)
    assert type(loaded) is type(result) and loaded == result
    assert all(getattr(loaded, later) is None for later in vars(result))


def test_later_fields_are_read_by_name(results):
    finding = results[anekit.Finding]
    printed = json.loads(attempt("check", REFUSED, "--as-is", "--json").stdout)["findings"][0]
    assert vars(finding) == {name: printed[name] for name in ("op", "line", "evidence")}
    assert finding.line > 0 and finding._replace(line=99).line == 99
    assert finding._replace(line=99) == finding
