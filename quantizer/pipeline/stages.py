"""The stages of a run."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from quantizer.calibration import Calibrator, calibration_cost
from quantizer.checkpoint import side_files
from quantizer.core import Options, Report, calibrates, log
from quantizer.execution import Launcher, Scheduler, choose_statistics, cut_units
from quantizer.planning import Plan
from quantizer.publishing.push import check_destination, push_folder
from quantizer.writer import Staging, check_disk, check_output, write_side_files

from .job import Job, plan_job, prepare
from .record import accompanying_files, all_stacks, command_line, identity, run_record
from .report import measure_errors, report_of
from .unused import unused_by_a_dry_run


def dry_run(model: str | Path, scheme: str | None, output: str | Path | None, options: Options) -> Report:
    job, plan = prepare(model, scheme, output, options)
    for note in (notes := unused_by_a_dry_run(options)):
        log.warning(note)
    cost = calibration_cost(plan, options) if calibrates(options) else None
    return replace(report_of(job, plan, notes=notes), calibration=cost, dry_run=True)


def run(model: str | Path, scheme: str | None, output: str | Path | None, options: Options) -> Report:
    with closing(Launcher(options)) as launcher:
        # Whatever headers and flags reveal is refused before a byte is written.
        job, plan = prepare(model, scheme, output, options)
        check_output(job.output, job.model.checkpoint.store)
        calibrator = Calibrator(job.model, options, job.output) if calibrates(options) else None
        if options.push:
            source, sizes = job.model.checkpoint.store, {shard.file: shard.size for shard in plan.shards}
            check_destination(options.push, options.private, options.overwrite, command_line(job), source, sizes)
        inputs = identity(job, plan, launcher.device_kind) | (calibrator.identity if calibrator else {})
        with Staging(job.output, inputs, options.overwrite).held() as staging:
            report = report_of(job, plan) if staging.finished else _write(job, plan, calibrator, launcher, staging)
            if options.push:
                push_folder(job.output, options.push, options.private, options.overwrite)
    return report


def _write(job: Job, plan: Plan, calibrator: Calibrator | None, launcher: Launcher, staging: Staging) -> Report:
    checkpoint = job.model.checkpoint
    if calibrator:
        log.info(cost := calibration_cost(plan, job.options, calibrator.tokens))
        check_disk(plan.shards, staging, side_files(checkpoint).nbytes(checkpoint.store) + cost.disk_bytes)
        measured = calibrator.measure(staging, plan)
        plan = plan if job.measured else plan_job(job, measured, told=plan.notes)
    units = cut_units(plan.conversion.tasks, plan.shards, choose_statistics(plan, job.options.importance))
    scheduler = Scheduler(checkpoint, plan.shards, units, staging)
    waves = calibrator.waves(scheduler, staging, launcher.ldlq_rows) if calibrator else [scheduler.pending]
    results = scheduler.run(waves, launcher, job.options.progress and not calibrator)
    report = report_of(job, plan, *measure_errors(units, results, with_ldlq=bool(calibrator)))
    record = run_record(job, plan, report)
    files, stacks = accompanying_files(job, plan, record), all_stacks(plan)
    write_side_files(staging.files, plan.shards, results, plan.config, files, stacks, record)
    staging.commit()
    return report
