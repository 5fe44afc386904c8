"""The client of graphreel: submit a pipeline of CUDA kernels once, then call it like a function."""

from graphreel.asynchronous import AsyncClient as AsyncClient
from graphreel.asynchronous import UnreadableFile as UnreadableFile
from graphreel.blocking import Client as Client
from graphreel.blocking import Pipeline as Pipeline
from graphreel.errors import *  # noqa: F403
from graphreel.pipeline import AsyncPipeline as AsyncPipeline
from graphreel.pipeline import Result as Result
from graphreel.pipeline import State as State
