"""The `ckptd.v1.Fleet` service."""

from typing import Protocol

from ckptd.metrics import Metrics
from ckptd.server.calls import Context, answering, send
from ckptd.types.fleet import Answer, FollowerStatus, Heartbeat
from ckptd.v1 import fleet_pb2 as pb
from ckptd.v1 import fleet_pb2_grpc, fleet_wire


class Followers(Protocol):
    """The daemon's side of these calls."""

    async def hear(self, beat: Heartbeat) -> Answer: ...
    async def fresh_followers(self) -> list[FollowerStatus]: ...


class FleetService(fleet_pb2_grpc.FleetServicer):
    """Translates each call for the daemon, and keeps no state."""

    def __init__(self, followers: Followers, metrics: Metrics) -> None:
        self._followers, self._metrics = followers, metrics

    async def Heartbeat(
        self, request: pb.HeartbeatRequest, context: Context
    ) -> pb.HeartbeatResponse:
        async with answering("Heartbeat", context, self._metrics):
            answer = await self._followers.hear(fleet_wire.decode_heartbeat(request))
        return pb.HeartbeatResponse(**answer._asdict())

    async def ListFollowers(self, request: pb.ListFollowersRequest, context: Context) -> None:
        async with answering("ListFollowers", context, self._metrics):
            for status in await self._followers.fresh_followers():
                follower = fleet_wire.encode_status(status)
                await send(context, pb.ListFollowersResponse(follower=follower))
