"""Runs the command in a child that starts at once, so that a kill lands in the work and not in the imports."""

import multiprocessing

from quantizer.execution.worker import Worker

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["quantizer.pipeline.stages", "quantizer.cli", "schemes.codecs.scalar.cpu", __name__])


def _command(words, prepare):
    from quantizer.cli import main
    from quantizer.execution import units
    from quantizer.writer import journal

    journal.INTERVAL, units.UNIT_WEIGHTS = 0.01, 1 << 16
    if prepare:
        prepare()
    main(words)


def start(*words, prepare=None):
    child = CONTEXT.Process(target=_command, args=([str(word) for word in words], prepare))
    child.start()
    return child


def finish(*words, prepare=None):
    child = start(*words, prepare=prepare)
    child.join()
    return child.exitcode


def stop_after(monkeypatch, count, error):
    """Returns the numbers of the units that get done."""
    done, run = [], Worker._attempt

    def counted(self, units):
        if len(done) >= count:
            raise error
        done.extend(unit.number for unit in units)
        return run(self, units)

    monkeypatch.setattr(Worker, "_attempt", counted)
    return done
