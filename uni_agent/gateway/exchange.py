"""Handles one request: builds its prompt, applies the token limits, parses the reply, and records the turn."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from array import array
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass

from uni_agent.gateway.conversation import (
    Call,
    Event,
    Message,
    PromptTooLong,
    ReplyEnd,
    Request,
    TextDelta,
    new_call_id,
)
from uni_agent.gateway.engines import Engine, EngineError, Generation, Output, Overflow, Prompt, Segment
from uni_agent.gateway.parsers import load_parser
from uni_agent.gateway.parsers.reader import Reader
from uni_agent.gateway.session import Fingerprint, Position, Session, Turn
from uni_agent.gateway.settings import Settings, load_format
from uni_agent.gateway.vocabulary import Decoder

_LONGEST_GAP = 2.0  # seconds between two outputs that count as writing; the rest of a longer gap is a stall
_SLOWEST_TOKEN = 0.1  # seconds that are added to that for each token of the later output
_INLINE_CHARACTERS = 16_000  # longer text is tokenized off the event loop
_MINUS_INFINITY = -9999.0  # how vLLM writes a logprob of minus infinity
_MAX_LOGPROB = 0.01  # above 0 only by rounding
_DEFAULT_CONTEXT = 32_768  # where neither the flags, the engine nor the checkpoint state one


class Model:
    """The template, parser and engine that all of a gateway's sessions share."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings = settings
        self.engine = engine
        chat = load_format(settings)
        self.template, self.parser, self._stated_length = chat.template, load_parser(chat.parser), chat.max_model_len

    @property
    def max_len(self) -> int:
        known = filter(None, (self.settings.max_model_len, self.engine.max_model_len))
        return min(known, default=self._stated_length or _DEFAULT_CONTEXT)

    async def encode(self, text: str) -> list[int]:
        encode = self.template.vocabulary.encode
        return encode(text) if len(text) < _INLINE_CHARACTERS else await asyncio.to_thread(encode, text)


@dataclass(slots=True)
class _Sample:
    ids: array[int]
    logprobs: array[float]
    last: Output | None = None  # the one with `finish`, once that has come
    cached_tokens: int = 0
    steps: tuple[int, int] | None = None
    seconds: float = 0  # of writing, from the first output on
    last_at: float | None = None

    def append(self, output: Output) -> None:
        if output.finish not in (None, "stop", "length"):
            raise EngineError("The engine aborted the generation.")
        if output.logprobs is None or len(output.logprobs) != len(output.ids):
            raise EngineError(f"The engine gave {len(output.logprobs or ())} logprobs for {len(output.ids)} tokens.")
        try:
            self.ids.extend(output.ids)
            self.logprobs.extend(output.logprobs)
        except (TypeError, OverflowError) as error:
            raise EngineError(f"The engine's token ids or logprobs are not usable numbers: {error}.") from error
        if not math.isfinite(sum(output.logprobs)) or _MINUS_INFINITY in output.logprobs:
            raise EngineError("The engine gave a logprob that is not finite.")
        if max(output.logprobs, default=0) > _MAX_LOGPROB:
            raise EngineError(
                "The engine gave a logprob above 0, so it returns logits. "
                "Start vLLM with --logprobs-mode raw_logprobs or processed_logprobs."
            )
        if output.min_global_steps is not None or output.max_global_steps is not None:
            steps = (output.min_global_steps, output.max_global_steps, *(self.steps or ()))
            known = [int(step) for step in steps if step is not None]
            self.steps = min(known), max(known)
        if type(output.cached_tokens) is int:
            self.cached_tokens = output.cached_tokens
        now = time.monotonic()
        self.seconds += min(now - (self.last_at or now), _LONGEST_GAP + _SLOWEST_TOKEN * len(output.ids))
        self.last_at = now if self.ids else None
        if not (self.last and self.last.finish):
            self.last = output


class Exchange:
    def __init__(self, model: Model, session: Session, request: Request, position: Position) -> None:
        self._model = model
        self._session = session
        self._request = request
        self._position = position
        self._path = self._position.turn.path() if self._position.turn else []
        self._history = Prompt([segment for turn in self._path for segment in (turn.given, turn.sampled)])
        self._sample = _Sample(array("I"), array("d"))
        self._events: list[Event] = []
        self._reasoning_tokens = 0

    async def prepare(self) -> int:
        """Render and tokenize what is new. Returns the prompt's length, estimated if it is far above the context."""
        template, request, position = self._model.template, self._request, self._position
        kwargs = request.template_kwargs | self._model.settings.chat_template_kwargs
        if position.turn is None:
            text = template.first(request.messages, request.tools, kwargs)
        else:
            last_id, calls = position.turn.sampled.ids[-1], request.messages[position.start - 1].calls
            text = template.after(last_id, calls, request.messages[position.start :], request.tools, kwargs)
        enough = 8 * self._model.max_len
        if len(text) > 2 * enough and (some := len(await self._model.encode(text[:enough]))) > self._model.max_len:
            self.prompt_tokens = len(self._history) + some * len(text) // enough
            return self.prompt_tokens
        self._given = Segment(array("I", await self._model.encode(text)))
        self._thinking = self._model.parser.opens_reasoning(text)
        self.prompt_tokens = len(self._history) + len(self._given.ids)
        return self.prompt_tokens

    def _limits(self) -> tuple[int, int]:
        """The context length that holds for this turn, and how many tokens it may sample."""
        options = self._session.options
        first = len(self._path[0].given.ids) if self._path else self.prompt_tokens
        if options.max_prompt_tokens and first > options.max_prompt_tokens:
            raise PromptTooLong(first, options.max_prompt_tokens)
        by_response = options.max_response_tokens and first + options.max_response_tokens
        limit = min(filter(None, (self._model.max_len, options.max_total_tokens, by_response)))
        if self.prompt_tokens >= limit:
            raise PromptTooLong(self.prompt_tokens, limit)
        caps = (limit - self.prompt_tokens, options.max_tokens_per_turn, self._request.max_tokens)
        return limit, min(filter(None, caps))

    @contextlib.contextmanager
    def continuing(self) -> Iterator[None]:
        """Mark the turn that is being continued as in use."""
        parent = self._position.turn
        if parent:
            parent.touch()
            parent.pending_requests += 1
        try:
            yield
        finally:
            if parent:
                parent.pending_requests -= 1

    async def events(self) -> AsyncGenerator[list[Event], None]:
        """The reply, as it is sampled. Closing this aborts the generation. Afterwards `ending` is set.

        Calls, and what follows them, wait for the end: clients run a call at once, even if the reply then fails or is
        cut off."""
        model, request = self._model, self._request
        limit, max_tokens = self._limits()
        generation = Generation(
            session=self._session.id,
            replica=self._session.replica,
            prompt=Prompt([*self._history.segments, self._given]),
            sampling=request.sampling | self._session.options.sampling_params,
            max_tokens=max_tokens,
            stop_ids=model.template.stop_ids,
            stream=request.stream or bool(request.stop),
        )
        reader = model.parser.reader(request.tools if request.may_call else [], self._thinking, request.stop)
        decoder = Decoder(model.template.vocabulary)
        held: list[Event] = []
        try:
            async with contextlib.aclosing(model.engine.generate(generation)) as outputs:
                async for output in outputs:
                    ready: list[Event] = []
                    for event in self._read(output, reader, decoder):
                        (held if held or isinstance(event, Call) else ready).append(event)
                    if ready:
                        yield self._record(ready)
                    if reader.stop_text is not None:
                        break
        except Overflow as error:
            raise PromptTooLong(self.prompt_tokens, min(error.limit or limit, limit)) from error
        yield self._end(held, reader, decoder)

    def _read(self, output: Output, reader: Reader, decoder: Decoder) -> list[Event]:
        sample, stop_ids = self._sample, self._model.template.stop_ids
        sample.append(output)
        events = reader.feed(decoder.feed([token for token in output.ids if token not in stop_ids]))
        if reader.reasoning_end and not self._reasoning_tokens:
            self._reasoning_tokens = decoder.tokens_until(reader.reasoning_end)
        if reader.stop_text is not None:
            kept = decoder.tokens_until(reader.stop_end)
            del sample.ids[kept:], sample.logprobs[kept:]
        return events

    def _end(self, held: list[Event], reader: Reader, decoder: Decoder) -> list[Event]:
        sample = self._sample
        finish = sample.last and sample.last.finish
        if not sample.ids and finish == "length":  # SGLang's answer when the prompt alone fills its KV cache
            raise PromptTooLong(self.prompt_tokens, self.prompt_tokens)
        if not sample.ids or not (finish or reader.stop_text):
            raise EngineError("The engine stopped before it had finished a reply.")
        cut_off = finish == "length" and sample.ids[-1] not in self._model.template.stop_ids
        reasoning = reader.reasoning
        events = held + reader.feed(decoder.flush()) + reader.finish(cut_off)
        cut_off = cut_off and not reader.stop_text
        # Even a complete call is dropped from a reply that was cut off: it may be half of what the model meant to do.
        events = self._record([event for event in events if not (cut_off and isinstance(event, Call))])
        called = any(isinstance(event, Call) for event in self._events)
        self.ending = ReplyEnd(
            reason="length" if cut_off else "calls" if called else "stop",
            tokens=len(sample.ids),
            reasoning_tokens=len(sample.ids) if reasoning else self._reasoning_tokens,
            stop_text=reader.stop_text,
            seconds=sample.seconds,
            unreadable_calls=0 if cut_off else reader.unreadable,
            cached_tokens=max(0, min(sample.cached_tokens, self.prompt_tokens - 1)),
        )
        return events

    def _record(self, events: list[Event]) -> list[Event]:
        merged: list[Event] = []
        for event in events:
            last = merged[-1] if merged else None
            if isinstance(event, Call):
                event = Call(event.name, event.arguments, new_call_id(event.id))
            elif isinstance(last, TextDelta) and last.kind == event.kind:
                last.text += event.text
                continue
            merged.append(event)
        self._events += merged
        return merged

    @contextlib.contextmanager
    def delivering(self) -> Iterator[None]:
        """Wraps the write of a reply's last bytes. The turn is recorded before the client can continue it, and is
        removed if the write fails."""
        sample, parent, events = self._sample, self._position.turn, self._events
        text, reasoning = (
            "".join(event.text for event in events if isinstance(event, TextDelta) and event.kind == kind)
            for kind in ("text", "reasoning")
        )
        fingerprint = Fingerprint.of(
            Message("assistant", text, reasoning, [each for each in events if isinstance(each, Call)])
        )
        kind = (sample.last and sample.last.logprobs_kind) or self._model.engine.logprobs_kind
        sampled = Segment(sample.ids)
        turn = Turn(parent, self._position.key, self._given, sampled, sample.logprobs, kind, fingerprint, sample.steps)
        if sample.last and sample.last.routed_experts is not None:
            turn.routed_experts = sample.last.routed_experts[: self.prompt_tokens + len(sample.ids)]
        self._session.add(turn)
        try:
            yield
        except BaseException:
            if not self._session.closed:
                self._session.remove(turn)
            raise
        if parent:
            parent.routed_experts = None  # the new turn's covers the whole sequence
