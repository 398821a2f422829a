"""Which errors mean that a request was too long. The wordings are providers' own, as users
reported them in public, or as a llama.cpp server gave them."""

import anthropic
import httpx2
import openai
import pytest
from agents import ModelBehaviorError
from langchain_core.exceptions import ContextOverflowError
from pydantic_ai.exceptions import ModelContextWindowExceededError, ModelHTTPError

from coordinator.clients.overflow import Overflow, overflow_of

REQUEST = httpx2.Request("POST", "http://127.0.0.1/v1")
MAXIMUM = "This model's maximum context length is"
TPM = "for gpt-4o in organization org-78a1 on tokens per min (TPM): Limit 30000,"

# fmt: off
TOO_LONG = [
    (400, f"{MAXIMUM} 4097 tokens. However, your messages resulted in 35569 tokens.", 4097, 35569),
    (400, f"{MAXIMUM} 131072 tokens. However, you requested 131134 tokens (122942 in the "
          "messages, 8192 in the completion).", 131072, 131134),
    (400, f"{MAXIMUM} 262144 tokens. However, you requested 128000 output tokens and your prompt "
          "contains at least 134145 input tokens, for a total of at least 262145 tokens.",
     262144, 262145),
    (400, f"'max_tokens' or 'max_completion_tokens' is too large: 4000. {MAXIMUM} 8192 tokens and "
          "your request has 5000 input tokens (4000 > 8192 - 5000).", 8192, 9000),
    (400, "Your input exceeds the context window of this model.", None, None),
    (400, "prompt is too long: 213462 tokens > 200000 maximum", 200000, 213462),
    (400, "input length and `max_tokens` exceed context limit: 199759 + 8192 > 200000, decrease "
          "input length or `max_tokens` and try again", 200000, 207951),
    (400, "Input is too long for requested model.", None, None),
    (400, "The input token count (1200293) exceeds the maximum number of tokens allowed "
          "(1048576).", 1048576, 1200293),
    (400, "The input token count exceeds the maximum number of tokens allowed (1048576).",
     1048576, None),
    (400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
     131072, 537812),
    (400, "Please reduce the length of the messages or completion.", None, None),
    (400, "request (3031 tokens) exceeds the available context size (2048 tokens), try "
          "increasing it", 2048, 3031),
    (500, "Context size has been exceeded.", None, None),
    (400, "The number of tokens to keep from the initial prompt is greater than the context "
          "length", None, None),
    (400, "prompt token count of 93854 exceeds the limit of 90000", 90000, 93854),
    (400, "invalid params, context window exceeds limit (2013)", None, None),
    (400, "Your request exceeded model token limit: 262144 (requested: 291351)", 262144, 291351),
    (400, "number of input tokens (204703) has exceeded max_prompt_tokens (202752) limit.",
     202752, 204703),
    (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 2048. Given: "
          "3474 `inputs` tokens and 60 `max_new_tokens`", 2048, 3474),
    (400, "Prompt contains 40,000 tokens, too large for model with 32,768 maximum context length",
     32768, 40000),
    (400, "Range of input length should be [1, 30720]", 30720, None),
    (429, f"Request too large {TPM} Requested 31538. The input or output tokens must be reduced "
          "in order to run successfully.", 30000, 31538),
    (413, "Request exceeds the maximum allowed number of bytes.", None, None),
    (400, "Request payload size exceeds the limit: 20971520 bytes.", None, None),
    (400, "We take a maximum of 900 tokens; this one came to 1200.", 900, 1200),
]
OTHER = [
    (429, f"Rate limit reached {TPM} Used 28000, Requested 4000. Please try again in 4s."),
    (429, f"Rate limit reached {TPM} Used 31000, Requested 4000. Please try again in 4s."),
    (429, "This request would exceed the rate limit for your organization of 20,000 input tokens "
          "per minute. Please reduce the prompt length or the maximum tokens requested."),
    (429, "Too many tokens, please wait before trying again."),
    (429, "You exceeded your current quota. Quota exceeded for metric: input_token_count, "
          "limit: 250000. Please retry in 41.5s."),
    (400, "max_tokens is too large: 100000. This model supports at most 16384 completion tokens, "
          "whereas you provided 100000."),
    (400, "max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens"),
    (400, f"{MAXIMUM} 8192 tokens. However, you requested 9010 tokens (10 in the messages, 9000 "
          "in the completion)."),
    (400, "Invalid 'tools': array too long. Expected an array with maximum length 128, but got an "
          "array with length 200 instead."),
    (400, "Too many tools: 200 exceeds the limit of 128."),
    (400, "Invalid value: 'my prompt is too long, isn't it'. Supported values are: 'user'."),
    (400, 'Could not parse "the context window was exceeded" as JSON.'),
    (400, "The context_window parameter is not supported."),
    (500, "context deadline exceeded"),
    (504, "The request took too long."),
    (401, "Too many invalid tokens were presented."),
]
# fmt: on


def refusal(status, message="", package=openai, **fields):
    error = {"message": message, **fields}
    body = error if package is openai else {"type": "error", "error": error}
    response = httpx2.Response(status, request=REQUEST)
    return package.APIStatusError(f"Error code: {status} - {body}", response=response, body=body)


def shapes(status, message):
    """The same refusal, as each client and framework passes it on."""
    wrapper = RuntimeError("the model failed")
    wrapper.__cause__ = refusal(status, message)
    gateway = Exception(f"litellm.APIError: ProviderException - {message}")
    gateway.status_code = status
    return [
        refusal(status, message),
        refusal(status, message, anthropic),
        refusal(status, "Provider returned error", metadata={"raw": message}),
        ModelHTTPError(status, "m", [{"error": {"message": message}}]),
        wrapper,
        gateway,
    ]


@pytest.mark.parametrize(("status", "message", "limit", "requested"), TOO_LONG)
def test_an_overflow_is_recognised_with_its_counts(status, message, limit, requested):
    in_mid_stream = openai.APIError(message, REQUEST, body={"message": message})
    for error in shapes(status, message) + [in_mid_stream] * (status != 413):
        assert overflow_of(error) == Overflow(limit, requested)


@pytest.mark.parametrize(("status", "message"), OTHER)
def test_other_refusals_are_not(status, message):
    assert {overflow_of(error) for error in shapes(status, message)} == {None}


def test_a_code_or_a_class_is_enough():
    for error in [
        refusal(400, code="context_length_exceeded"),
        refusal(400, type="exceed_context_size_error"),
        refusal(400, "maximum length 10, got 20", code="string_above_max_length", param="input[1]"),
        ContextOverflowError("no"),
        ModelContextWindowExceededError("m", "no"),
    ]:
        assert overflow_of(error) == Overflow()
    assert overflow_of(refusal(400, code="array_above_max_length", param="tools")) is None


def test_a_failed_response_under_the_agents_sdk():
    def failed(code, message):
        error = openai.types.responses.ResponseError.model_construct(code=code, message=message)
        return ModelBehaviorError(
            f"Responses stream ended with terminal event `response.failed`. error={error}."
        )

    assert overflow_of(failed("context_length_exceeded", "No.")) == Overflow()
    assert overflow_of(failed("invalid_prompt", TOO_LONG[0][1])) == Overflow(4097, 35569)
    assert overflow_of(failed("rate_limit_exceeded", "Too many tokens.")) is None


def test_only_a_service_can_refuse():
    looped = ValueError("prompt is too long")
    looped.__cause__ = looped
    assert overflow_of(looped) is None
    assert overflow_of(ModelBehaviorError("Invalid JSON input: prompt is too long")) is None
