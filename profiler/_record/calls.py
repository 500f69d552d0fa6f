"""Tells the native journal which line is calling XLA, and which executable it runs.

`jax.jit` finds and launches its executable in C++. So each call starts with a guess, the executable
that its function ran last, which is corrected as the call returns.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, ref

import jax

from .. import _jax
from .._report import COPIED_IN, Label, Program, Site
from ..pool._bindings import Allocation, enter, leave, native
from ..pool._xla import arena_of
from .labels import Labels
from .refused_call import RefusedCall, refused_call
from .sources import stack_of, wrapper_frame
from .steps import program_of

_SECONDS_BETWEEN_SAMPLES = 0.25
_STARTING = Program("", COPIED_IN, purpose="preparation")
_COMPILING = Program(
    "compiling", Label("XLA's trials of algorithms", role="workspace"), purpose="preparation"
)
_BLOCK = Program("", Label("block of the pool's"))
_COPY = Program("device_put", Label("device_put between devices"))

_Function = Callable[..., Any]


class _Thread(threading.local):
    is_muted = False
    """Whether calls go unlabelled because an outer one labels their blocks, as while `fit`
    plans."""
    launched: "ref[_jax.Launcher] | None" = None
    """The executable that this thread last launched from Python."""
    ran: Program | None = None
    """The program that this thread's latest call of a jitted function turned out to run."""
    was_refused = False
    """Whether that call ran out of memory. A GPU raises only when the results are used."""

    def last_launcher(self) -> _jax.Launcher | None:
        return self.launched and self.launched()


class Calls:
    def __init__(self, labels: Labels) -> None:
        self._labels, self._thread = labels, _Thread()
        self._sites: dict[tuple[Any, ...], int] = {}
        self._turns = Counter[Program]()
        self._latest: WeakKeyDictionary[Any, Program] = WeakKeyDictionary()
        self._named: set[Program] = set()
        self._next_sample = 0.0
        self.refused: RefusedCall | None = None
        """The last call that ran out of memory."""

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with (
            _jax.intercepting(
                jitted=self._jitted,
                launch=self._launch,
                returned=self._returned,
                put=lambda call: self._around(call, _put_program),
                copy=lambda call: self._around(call, lambda *_: _COPY),
                compile=lambda call: self._around(call, lambda *_: _COMPILING),
            ),
            _jax.replacing(Allocation, "__init__", lambda c: self._around(c, lambda *_: _BLOCK)),
        ):
            yield

    def site(self, program: Program, where: _jax.Where | None = None) -> int:
        """The number of a call's site, by default at the calling line. It is 0 on Shoehorn's own
        threads, whose blocks count for the call that they work for."""
        where = where or _jax.where()
        number = self._sites.get(key := (program, *where))
        if number is None:
            stack = stack_of(_jax.places(where[0]))
            is_helper = not stack and threading.current_thread().name.startswith("shoehorn")
            # The advice for a call that runs out of memory depends on it.
            if stack and (wrapper := wrapper_frame()):
                stack += (wrapper,)
            site = Site(program, stack, _jax.scope_text(where))
            number = self._sites[key] = 0 if is_helper else self._labels.number(site)
        return number

    @contextlib.contextmanager
    def within(self, program: Program, *, muted: bool) -> Iterator[None]:
        site, was_muted = self.site(program), self._thread.is_muted
        call = enter(site)
        try:
            self._thread.is_muted = muted
            yield
        finally:
            self._thread.is_muted = was_muted
            self._leave(call, site)
            # The planner survives its own refusals, so they aren't the call's.
            self._thread.was_refused &= not muted

    def _name_arguments(self, program: Program, arguments: Callable[[], Iterable[Any]]) -> None:
        """Records which blocks are a program's arguments. Its first call is enough: after that, its
        state is what the program itself returned."""
        if not program.arguments or program in self._named:
            return
        self._named.add(program)
        site, labels = self.site(program), program.arguments
        for number, (label, array) in enumerate(zip(labels, arguments(), strict=False)):
            # A deleted or failed array raises here. The call itself will report it.
            with contextlib.suppress(RuntimeError, ValueError):
                for device, address in _jax.buffers_of(array):
                    tier = arena_of(device).handle
                    native.shoehorn_note_argument(
                        tier, address, site, number, label.role != "other"
                    )

    def _time_waits(self, program: Program) -> None:
        if program.facts and (period := program.facts["wait_period"]):
            turn = self._turns[program]
            self._turns[program] += 1
            # A plan's first call is slow to launch, so the second is timed too.
            native.shoehorn_time_waits(turn < 2 or turn % period == 0)

    def _leave(self, call: int, site: int) -> None:
        if leave(call, site):
            self._thread.was_refused = True
        if (now := time.monotonic()) > self._next_sample:
            self._next_sample = now + _SECONDS_BETWEEN_SAMPLES
            native.shoehorn_sample()

    def _jitted(self, original: _Function) -> _Function:
        thread, latest = self._thread, self._latest

        def __call__(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if thread.is_muted or _jax.is_tracing():
                return original(function, *args, **kwargs)
            where, guess = _jax.where(), latest.get(function, _STARTING)
            site, thread.ran, thread.launched = self.site(guess, where), None, None
            call, results, thread.was_refused = enter(site), None, False
            try:
                self._time_waits(guess)
                results = original(function, *args, **kwargs)
            except BaseException as error:
                # XLA's autotuner gets past most refusals, so there only the error tells.
                thread.was_refused |= "RESOURCE_EXHAUSTED" in str(error)
                # The traceback reads as it does without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                if (ran := thread.ran) and ran is not guess:
                    latest[function], site = ran, self.site(ran, where)
                elif not ran and (launcher := thread.last_launcher()):
                    # The launch was a call of its own, and this one only prepared it.
                    latest[function], site = program_of(launcher), self.site(_STARTING, where)
                elif not ran:
                    # C++ may have cached the executable while we were muted, without our hook.
                    _jax.forget_executables(function)
                thread.ran = thread.launched = None
                self._leave(call, site)
                if thread.was_refused:
                    self.refused, thread.was_refused = None, False
                    # If it was the tracing that ran out, it does so again.
                    with contextlib.suppress(Exception):
                        self.refused = refused_call(function, args, kwargs, results)
            return results

        return __call__

    def _launch(self, original: _Function) -> _Function:
        def __call__(launcher: _jax.Launcher, *args: Any) -> Any:
            __tracebackhide__ = True
            if self._thread.is_muted:
                return original(launcher, *args)
            program = program_of(launcher)
            self._name_arguments(program, lambda: _jax.parameters_of(launcher, args))
            with self.within(program, muted=False):
                self._time_waits(program)
                results = original(launcher, *args)
                if _jax.executable_of(launcher).client.platform == "cpu":
                    _wait_on_cpu(results)
            self._thread.launched = ref(launcher)
            return results

        return __call__

    def _returned(self, executable: Any) -> Callable[[Sequence[Any]], None] | None:
        """What to call whenever C++ has run the executable that was just launched from Python."""
        thread, launcher = self._thread, self._thread.last_launcher()
        if not launcher or _jax.executable_of(launcher) is not executable:
            return None
        on_cpu, program = executable.client.platform == "cpu", program_of(launcher)

        def note(results: Sequence[Any]) -> None:
            if not thread.is_muted:
                thread.ran = program
                if on_cpu:
                    _wait_on_cpu(results)

        return note

    def _around(self, original: _Function, program: Callable[..., Program]) -> _Function:
        def labelled(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._thread.is_muted or not (site := self.site(program(*args))):
                return original(*args, **kwargs)
            call = enter(site)
            try:
                return original(*args, **kwargs)
            finally:
                leave(call, site)

        return labelled


def _wait_on_cpu(results: Sequence[Any]) -> None:
    """Waits for a call's results. On the CPU, XLA hands a call whose arguments aren't ready to
    another thread, which would take its blocks under some later line."""
    try:
        if results and type(results[0]) is _jax.Array:
            results[0].block_until_ready()
    except jax.errors.JaxRuntimeError:
        # Whoever uses the result gets the error.
        return


def _put_program(aval: Any = None, *_: Any) -> Program:
    return _put_of(aval)


@lru_cache(4096)
def _put_of(aval: Any) -> Program:
    return Program("device_put", Label("device_put", _jax.shape_text(aval), role="input"))
