"""The checks of `SamplingParams` and of the options, and the words of their errors."""

import numpy as np
import pytest

from disagg.errors import DisaggError, InvalidRequestError
from disagg.protocol import wire
from disagg.protocol.sampling_params import SamplingParams, StructuredOutputsParams
from disagg.protocol.speculation import Speculation
from disagg.settings.options import EngineOptions, ServerOptions


@pytest.mark.parametrize(
    ("name", "value", "ending"),
    [
        ("n", 0, "an integer of at least 1, not 0"),
        ("n", True, "an integer of at least 1, not True"),
        ("n", "\ud800", "an integer of at least 1, not '\\ud800'"),
        ("n", 2**63, f"and at most {2**63 - 1}, not {2**63}"),
        ("temperature", None, "a number of at least 0, not None"),
        ("temperature", float("nan"), "a number of at least 0, not nan"),
        ("top_p", np.float32(0), "a number above 0 and at most 1, not 0.0"),
        ("ignore_eos", "yes", "true or false, not 'yes'"),
        ("truncation_side", "up", "one of left, right, not 'up'"),
        ("stop", ["a", ""], "a list of such strings, not ['']"),
        ("bad_words", ["a", [], [1]], "at least one token id, not [[]]"),
        ("bad_words", ["a", " ", [1]], "words, not blanks"),
        ("allowed_token_ids", [], "at least one token id, not []"),
        ("logit_bias", dict.fromkeys(range(999), 1) | {700: 101}, "from -100 to 100, not {700: 101}"),
    ],
    ids=range(14),
)
def test_a_bad_parameter_is_refused_with_its_name_and_cause(name, value, ending):
    with pytest.raises(InvalidRequestError, match=f"^{name} must ") as caught:
        SamplingParams(**{name: value})
    assert str(caught.value).endswith(ending)
    assert caught.value.field == name


@pytest.mark.parametrize(
    ("name", "value", "plain"),
    [
        ("max_tokens", np.int64(3), 3),
        ("temperature", np.float64(0.5), 0.5),
        ("temperature", 0, 0.0),
        ("ignore_eos", np.True_, True),
        ("skip_special_tokens", None, True),
        ("logprobs", True, 1),
        ("cache_salt", np.str_("a"), "a"),
        ("stop_token_ids", np.arange(2), [0, 1]),
        ("bad_words", ("a", np.arange(2)), ["a", [0, 1]]),
        ("logit_bias", {"1": 2, np.int32(3): np.float16(4)}, {1: 2.0, 3: 4.0}),
    ],
)
def test_other_forms_of_a_parameter_become_pythons_own(name, value, plain):
    assert repr(getattr(SamplingParams(**{name: value}), name)) == repr(plain)


@pytest.mark.parametrize("name", ["stop", "stop_token_ids", "bad_words", "logit_bias"])
def test_parameters_share_no_list_or_dict(name):
    params = SamplingParams(**{name: None})
    assert getattr(params, name) is not getattr(SamplingParams(**{name: None}), name)
    assert getattr(params, name) is not getattr(params.clone(), name)


def test_a_clone_does_not_check_its_schema_again():
    wanted = StructuredOutputsParams(json={"type": "object"})
    assert SamplingParams(structured_outputs=wanted).clone().structured_outputs is wanted


@pytest.mark.parametrize(
    ("kind", "name", "value", "wanted"),
    [
        (EngineOptions, "num_pages", 0, "an integer of at least 1"),
        (EngineOptions, "gpu_memory_utilization", 1.5, "a number above 0 and at most 1"),
        (ServerOptions, "worker_timeout", 0.5, "a number of at least 1"),
        (ServerOptions, "allowed_origins", [5], "a list of strings"),
    ],
)
def test_a_bad_option_is_refused_with_its_name_and_cause(kind, name, value, wanted):
    with pytest.raises(DisaggError) as caught:
        kind(**{name: value})
    assert str(caught.value) == f"{name} must be {wanted}, not {value}"


@pytest.mark.parametrize(
    ("given", "kept"),
    [(None, None), ("off", "off"), ('{"method": "mtp"}', Speculation("mtp"))],
)
def test_speculative_config_is_parsed_once_and_reaches_a_worker(given, kept):
    options = EngineOptions(speculative_config=given)
    assert options.speculative_config == kept
    assert wire.decode(wire.encode(options), EngineOptions) == options
