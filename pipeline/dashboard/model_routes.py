"""The requests of the Models screen: versions, reports, jobs, and the signs in a photo."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web

from pipeline.dashboard import operations
from pipeline.dashboard.catalog import DataEntry, find_data
from pipeline.dashboard.guards import parse_request
from pipeline.dashboard.job_queue import JobQueue
from pipeline.dashboard.model_listing import find_export, find_report, format_export_label, list_models
from pipeline.dashboard.photo import find_signs
from pipeline.dashboard.services import Service
from pipeline.dashboard.training_plans import TrainingPlan, format_sources, plan_retraining, plan_training
from pipeline.dashboard.worker import Worker
from pipeline.dashboard.workspace import NotFoundError, Workspace, compute_id
from pipeline.tasks.steering.dataset import BUILTIN
from roadcraft.errors import UserError
from roadcraft.filesystem import create_timestamped_directory
from roadcraft.flags import format_arguments
from serving import repository
from serving.card import SteeringCard, narrow_card, read_card

# A report has no script, and anything else that is named report.html must not run one with the page's origin.
_REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
_JOB_PATH = "/api/jobs/{id:[0-9]{1,9}}"


class _TrainRequest(msgspec.Struct, forbid_unknown_fields=True):
    data_ids: list[str]
    base_id: str | None = None


class _RetrainRequest(msgspec.Struct, forbid_unknown_fields=True):
    model_name: str = "steering"


class _CompareRequest(msgspec.Struct, forbid_unknown_fields=True):
    data_ids: list[str]
    model_ids: Annotated[list[str], msgspec.Meta(min_length=1)]


class _ConvertRequest(msgspec.Struct, forbid_unknown_fields=True):
    model_id: str


class ModelRoutes:
    """Runs jobs in `job_queue`, inspects data in `reader`, and sends photos to `server`."""

    def __init__(self, workspace: Workspace, reader: Worker, job_queue: JobQueue, server: Service) -> None:
        self._workspace = workspace
        self._reader = reader
        self._job_queue = job_queue
        self._server = server

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/models", self._list_models),
            web.post("/api/models/{id}/publish", self._publish_model),
            web.get("/reports/{id}", self._get_report),
            web.post("/api/signs", self._find_signs),
            web.post("/api/jobs/train", self._submit_training),
            web.post("/api/jobs/retrain", self._submit_retraining),
            web.post("/api/jobs/compare", self._submit_comparison),
            web.post("/api/jobs/convert", self._submit_conversion),
            web.post(f"{_JOB_PATH}/cancel", self._cancel_job),
            web.post(f"{_JOB_PATH}/dismiss", self._dismiss_job),
            web.get(f"{_JOB_PATH}/file", self._get_converted_file),
        ]

    async def _list_models(self, _request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(list_models, self._workspace))

    async def _publish_model(self, request: web.Request) -> web.Response:
        """Publishes a run's export, or rolls back to a version."""
        export = await self._find_export(request.match_info["id"])
        export_directory = self._workspace.export_directory
        if export.name == repository.RUN_EXPORT_NAME:
            self._workspace.validate_path(export_directory / read_card(export).model_name)
            version = await asyncio.to_thread(repository.publish_run, export_directory, export.parent)
        else:
            target = format_export_label(export)
            _, version = await asyncio.to_thread(repository.roll_back_model, export_directory, target)
        result = {"published_as": format_export_label(version)}
        for job in self._job_queue.list_jobs():
            if job.result and job.result.get("model_id") == compute_id(export):
                job.result |= result
        return web.json_response(result)

    async def _get_report(self, request: web.Request) -> web.FileResponse:
        report = await asyncio.to_thread(find_report, self._workspace, request.match_info["id"])
        headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": _REPORT_POLICY}
        return web.FileResponse(report, headers=headers)

    async def _find_signs(self, request: web.Request) -> web.Response:
        content = await request.read()
        if not self._server.is_listening:
            raise UserError(self._server.error or "the model server is still starting; try again in a moment")
        return web.json_response(await asyncio.to_thread(find_signs, content, self._server.address))

    async def _submit_training(self, request: web.Request) -> web.Response:
        body = await parse_request(request, _TrainRequest)
        entries = await self._find_entries(body.data_ids)
        sources = [str(entry.path) for entry in entries]
        base_export = await self._find_export(body.base_id) if body.base_id else None
        task = None
        if not base_export and any(entry.format in (None, "zip") for entry in entries):
            task = await self._reader.call(operations.find_task_name, sources)
        return self._submit_plan(plan_training(self._workspace, sources, base_export, task))

    async def _submit_retraining(self, request: web.Request) -> web.Response:
        body = await parse_request(request, _RetrainRequest)
        return self._submit_plan(await asyncio.to_thread(plan_retraining, self._workspace, body.model_name))

    def _submit_plan(self, plan: TrainingPlan) -> web.Response:
        return web.json_response(self._job_queue.submit_job(operations.TRAIN, plan.title, plan.arguments).to_json())

    async def _submit_comparison(self, request: web.Request) -> web.Response:
        body = await parse_request(request, _CompareRequest)
        sources = [str(entry.path) for entry in await self._find_entries(body.data_ids)]
        exports = [await self._find_export(model_id) for model_id in body.model_ids]
        title = f"Evaluate {', '.join(map(format_export_label, exports))} on {format_sources(sources)}"
        arguments = format_arguments(model=exports, data=sources, run_dir=self._workspace.run_directory)
        return web.json_response(self._job_queue.submit_job(operations.COMPARE, title, arguments).to_json())

    async def _submit_conversion(self, request: web.Request) -> web.Response:
        body = await parse_request(request, _ConvertRequest)
        export = await self._find_export(body.model_id)
        is_on_board = narrow_card(read_card(export), SteeringCard).is_on_board
        directory = create_timestamped_directory(self._workspace.run_directory, "export")
        output = directory / ("pilot.tflite" if is_on_board else "steering.tflite")
        file_format = "donkeycar" if is_on_board else "tflite"
        title = f"Convert {format_export_label(export)} for {'Donkeycar' if is_on_board else 'LiteRT'}"
        arguments = format_arguments(model=export, format=file_format, output=output, run_dir=directory.parent)

        def describe_file(_: None) -> dict[str, Any]:
            return {"path": str(output), "filename": output.name}

        return web.json_response(
            self._job_queue.submit_job(operations.CONVERT, title, arguments, describe_file).to_json()
        )

    async def _cancel_job(self, request: web.Request) -> web.Response:
        await asyncio.shield(self._job_queue.cancel(int(request.match_info["id"])))
        return web.json_response({})

    async def _dismiss_job(self, request: web.Request) -> web.Response:
        self._job_queue.dismiss_job(int(request.match_info["id"]))
        return web.json_response({})

    async def _get_converted_file(self, request: web.Request) -> web.FileResponse:
        job = self._job_queue.get_job(int(request.match_info["id"]))
        if job.operation is not operations.CONVERT or not job.result:
            raise NotFoundError(f"job {job.id} has written no file")
        headers = {"Content-Disposition": f'attachment; filename="{job.result["filename"]}"'}
        return web.FileResponse(job.result["path"], headers=headers)

    async def _find_export(self, model_id: str) -> Path:
        return await asyncio.to_thread(find_export, self._workspace, model_id)

    async def _find_entries(self, data_ids: list[str]) -> list[DataEntry]:
        """Like `find_data`, and accepts `BUILTIN` as the ID of generated laps."""
        if not data_ids:
            raise UserError("select at least one recording or dataset")
        entry_ids = [data_id for data_id in data_ids if data_id != BUILTIN]
        entries = await asyncio.to_thread(find_data, self._workspace, entry_ids)
        return [*entries, DataEntry(Path(BUILTIN), "log", 0)] if BUILTIN in data_ids else entries
