"""The requests of the Recordings screen."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

import msgspec
from aiohttp import web

from pipeline.dashboard import operations
from pipeline.dashboard.catalog import DataEntry, find_data, list_data
from pipeline.dashboard.guards import parse_request
from pipeline.dashboard.job_queue import JobQueue
from pipeline.dashboard.mark_editor import MarkEditor
from pipeline.dashboard.model_listing import find_export, format_export_label
from pipeline.dashboard.timeline import COLUMN_NAMES, Timeline, read_timeline
from pipeline.dashboard.worker import Worker
from pipeline.dashboard.workspace import NotFoundError, Workspace
from roadcraft.errors import UserError
from roadcraft.flags import format_arguments

_MAX_OPEN_RECORDINGS = 4


class _MarkRequest(msgspec.Struct, forbid_unknown_fields=True):
    """An inclusive range of rows. The rows' lines show whether the page has the current recording."""

    rows: tuple[int, int]
    lines: tuple[int, int]
    is_excluded: bool


class _PredictRequest(msgspec.Struct, forbid_unknown_fields=True):
    model_id: str


class _OpenRecording(NamedTuple):
    entry: DataEntry
    timeline: Timeline
    worker_id: int | None  # That process owns the frames that were extracted from a zip archive or a video.


class RecordingRoutes:
    """Reads recordings in `reader`, and keeps the latest few open."""

    def __init__(self, workspace: Workspace, reader: Worker, job_queue: JobQueue) -> None:
        self._workspace = workspace
        self._reader = reader
        self._job_queue = job_queue
        self._open_recordings: dict[str, _OpenRecording] = {}
        self._editors: dict[str, MarkEditor] = defaultdict(lambda: MarkEditor(workspace))

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/data", self._list_data),
            web.get("/api/recordings/{id}", self._get_summary),
            web.get("/api/recordings/{id}/columns", self._get_columns),
            web.get("/api/recordings/{id}/frames/{row:[0-9]{1,9}}", self._get_frame),
            web.get("/api/recordings/{id}/analysis", self._get_analysis),
            web.post("/api/recordings/{id}/marks", self._set_excluded),
            web.post("/api/recordings/{id}/undo", self._undo_edit),
            web.post("/api/recordings/{id}/predict", self._submit_prediction),
        ]

    async def _list_data(self, _request: web.Request) -> web.Response:
        entries = await asyncio.to_thread(list_data, self._workspace)
        return web.json_response([entry._asdict() | {"id": entry.id, "path": str(entry.path)} for entry in entries])

    async def _get_summary(self, request: web.Request) -> web.Response:
        entry, timeline, _ = await self._open_recording(request.match_info["id"], checks_changes=True)
        fields = {"path": str(entry.path), "column_names": COLUMN_NAMES, "findings": timeline.findings}
        return await self._respond_with_events(entry, timeline, **fields)

    async def _get_columns(self, request: web.Request) -> web.Response:
        _, timeline, _ = await self._open_recording(request.match_info["id"])
        return web.Response(body=timeline.serialize_columns(), content_type="application/octet-stream")

    async def _get_frame(self, request: web.Request) -> web.Response:
        _, timeline, _ = await self._open_recording(request.match_info["id"])
        row = int(request.match_info["row"])
        if row >= len(timeline.recording):
            raise NotFoundError(f"row must be under {len(timeline.recording)}; got {row}")
        path = timeline.get_image_path(row)
        if not path:
            raise NotFoundError(f"line {timeline.recording.line_number[row]} has no usable center frame")
        if not timeline.is_extracted(path):
            self._workspace.validate_path(path)
        return web.json_response(await asyncio.to_thread(timeline.serialize_frame, row))

    async def _get_analysis(self, request: web.Request) -> web.Response:
        entry, timeline, _ = await self._open_recording(request.match_info["id"])
        if not timeline.analysis:
            timeline.analysis = await self._reader.call(operations.analyze_recording, entry.path)
        return await self._respond_with_events(entry, timeline)

    async def _set_excluded(self, request: web.Request) -> web.Response:
        body = await parse_request(request, _MarkRequest)
        entry, timeline, _ = await self._open_recording(request.match_info["id"])
        first_row, last_row = body.rows
        if not 0 <= first_row <= last_row < len(timeline.recording):
            raise UserError(f"rows must be an ascending pair from 0 to {len(timeline.recording) - 1}; got {body.rows}")
        if tuple(timeline.recording.line_number[[first_row, last_row]]) != body.lines:
            raise UserError(f"{entry.path} has changed since the page opened it; reload the page")
        await asyncio.to_thread(self._editors[entry.id].set_excluded, timeline, first_row, last_row, body.is_excluded)
        return await self._respond_with_events(entry, timeline)

    async def _undo_edit(self, request: web.Request) -> web.Response:
        entry, timeline, _ = await self._open_recording(request.match_info["id"])
        await asyncio.to_thread(self._editors[entry.id].undo_edit)
        return await self._respond_with_events(entry, timeline)

    async def _submit_prediction(self, request: web.Request) -> web.Response:
        body = await parse_request(request, _PredictRequest)
        export = await asyncio.to_thread(find_export, self._workspace, body.model_id)
        entry, timeline, _ = await self._open_recording(request.match_info["id"])

        def store_predictions(result: operations.RecordingPredictions) -> dict[str, object]:
            current = self._open_recordings.get(entry.id)
            (current.timeline if current else timeline).set_predictions(result.logs, result.failures)
            return result.summary

        job = self._job_queue.submit_job(
            operations.PREDICT,
            f"{format_export_label(export)} on {entry.path}",
            format_arguments(model=[export], data=[entry.path]),
            store_predictions,
            data_id=entry.id,
        )
        return web.json_response(job.to_json())

    async def _respond_with_events(self, entry: DataEntry, timeline: Timeline, **fields: object) -> web.Response:
        events = await asyncio.to_thread(timeline.list_events)
        return web.json_response({"events": events, "can_undo": self._editors[entry.id].can_undo, **fields})

    async def _open_recording(self, data_id: str, checks_changes: bool = False) -> _OpenRecording:
        """Returns the open recording, after reading it if necessary. Only `checks_changes` lists any directory."""
        opened = self._open_recordings.get(data_id)
        if opened and opened.worker_id != self._reader.process_id and opened.timeline.temp_directories:
            opened = None
        if checks_changes or not opened:
            [entry] = await asyncio.to_thread(find_data, self._workspace, [data_id])
            if not opened or opened.entry != entry:
                timeline = await self._reader.call(read_timeline, entry.path)
                opened = _OpenRecording(entry, timeline, self._reader.process_id)
        self._open_recordings.pop(data_id, None)
        self._open_recordings[data_id] = opened
        if len(self._open_recordings) > _MAX_OPEN_RECORDINGS:
            del self._open_recordings[next(iter(self._open_recordings))]
        return opened
