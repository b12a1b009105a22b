"""The recipe's `agent` and `sandbox` sections: multi-turn loops, tools, interactions, and running the model's code."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from megarl.config.fields import (
    Count,
    MemoryMib,
    ProcessesOrZero,
    ProgramSeconds,
    Seconds,
    Section,
    Text,
    Tokens,
)

SINGLE_TURN, TOOL_LOOP, PROGRAM = "single_turn_agent", "tool_agent", "program"  # the first two are verl's names
Command = Annotated[list[Text], Field(min_length=1)]
_PROGRAMS_AT_ONCE = 32


class ToolConfig(Section):
    """One entry of `agent.tools` or `agent.interactions`. A plain string is short for `{use: STRING}`."""

    use: Text | None = None  # a built-in name, or FILE.py:NAME
    mcp: Command | Text | None = None  # a server's command, or its URL
    name: Text | None = None
    config: dict[str, Any] = Field({})  # arguments that the model does not see; for an MCP server, its environment
    only: list[Text] | None = None  # which of an MCP server's tools to offer
    max_concurrent: Count | None = None
    tool_schema: dict[str, Any] | None = None  # for a class that was written for verl

    @model_validator(mode="before")
    @classmethod
    def _text_is_use(cls, given: Any) -> Any:
        return {"use": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.use is None) == (self.mcp is None):
            raise ValueError("each entry needs either `use` or `mcp`")
        if isinstance(self.mcp, str) and not self.mcp.startswith(("http://", "https://")):
            raise ValueError("`mcp` is a URL, or a command as a list such as [python, server.py]")
        if (self.name or self.tool_schema) if self.mcp else self.only:
            raise ValueError("`name` and `tool_schema` apply to `use`, and `only` to `mcp`")
        if isinstance(self.mcp, str) and self.config:
            raise ValueError("`config` is the environment of a server's command, and has no effect on a URL")
        return self


_Entries = Annotated[list[ToolConfig] | None, BeforeValidator(lambda v: [v] if isinstance(v, str | dict) else v)]


class AgentConfig(Section):
    """The recipe's `agent` section, which configures multi-turn episodes."""

    tools: _Entries = Field(None, description="`calculator`, `python`, `FILE.py:NAME` or `{mcp: ...}`, or a list.")
    interactions: _Entries = Field(None, description="Simulated users or environments, as `FILE.py:NAME`, or a list.")
    command: Command | None = Field(None, description="A program to run as each episode, against its chat endpoint.")
    score_crashes: bool = Field(False, description="Score a program that exits with an error, instead of failing it.")
    loops: dict[str, Text] = Field({}, description="Your own loops as `FILE.py:NAME`, by a row's `agent_name`.")
    loop: Text | None = Field(
        None, description="For rows with no `agent_name`: such a name, or `FILE.py:NAME`. null: what the keys imply."
    )
    parser: Text = Field(
        "auto", description="A [parser's name](agents.md#formats), or `FILE.py:NAME`. `auto`: by the chat template."
    )
    max_turns: Count = Field(1, description="How often the model may speak in an episode.")
    max_turn_tokens: Tokens | None = Field(None, description="One turn is cut off here.")
    max_parallel_calls: Count = Field(8, description="Tool calls that are run in one turn. Further ones get an error.")
    max_tool_output_chars: Count = Field(2000, description="The middle of a longer output is left out.")
    tool_timeout_s: Seconds = Field(30.0, description="A tool still running then gives an error observation.")
    timeout_s: Seconds = Field(
        1800.0, description="An episode ends then, and is scored as it stands. Time in an engine does not count."
    )
    max_episodes: Count | None = Field(
        None, description=f"Multi-turn episodes under way at once. null: all, or {_PROGRAMS_AT_ONCE} programs a worker."
    )
    workers: ProcessesOrZero | None = Field(
        None, description="Processes that run them. 0: the driver. null: one on each node, if there are several."
    )

    @property
    def default_loop(self) -> str:
        """The name of the agent loop for rows that have no `agent_name`."""
        if self.loop:
            return self.loop
        if self.command:
            return PROGRAM
        return TOOL_LOOP if self.tools or self.interactions else SINGLE_TURN

    @property
    def loop_names(self) -> list[str]:
        """The loop names that a row's `agent_name` may have."""
        return [SINGLE_TURN, TOOL_LOOP, *([PROGRAM] if self.command else []), *self.loops]

    @property
    def custom_loops(self) -> dict[str, str]:
        """The user's custom loops: each one's `FILE.py:NAME`, by its name."""
        return self.loops | ({self.loop: self.loop} if self.loop and self.loop not in self.loop_names else {})

    @property
    def multi_turn(self) -> bool:
        return bool(self.tools or self.interactions or self.command or self.custom_loops)

    def episodes_at_once(self, workers: int) -> int | None:
        """Return how many multi-turn episodes may run at once on this many workers, or None for no limit."""
        return self.max_episodes or (_PROGRAMS_AT_ONCE * max(workers, 1) if self.command else None)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if taken := self.loops.keys() & {SINGLE_TURN, TOOL_LOOP, PROGRAM}:
            raise ValueError(f"loops.{min(taken)} has the name of a built-in loop")
        if self.loop and self.loop not in self.loop_names and ":" not in self.loop:
            raise ValueError(f"loop={self.loop} must be FILE.py:NAME or one of {', '.join(self.loop_names)}")
        if any(entry.mcp for entry in self.interactions or []):
            raise ValueError("an MCP server belongs under tools, not interactions")
        if self.score_crashes and not self.command:
            raise ValueError("score_crashes has no effect without command")
        changed = [name for name, field in AgentConfig.model_fields.items() if getattr(self, name) != field.default]
        if not self.multi_turn and (idle := sorted(set(changed) - {"tools", "interactions", "loop"})):
            raise ValueError(f"{idle[0]} has no effect without tools, interactions, a command or a loop of your own")
        return self


class SandboxConfig(Section):
    """The recipe's `sandbox` section, which limits the code that the model writes."""

    timeout_s: ProgramSeconds = Field(5.0, description="For one run of a model's code: a `python` call, or one test.")
    memory_mib: MemoryMib = Field(1024, description="The address space of each of its processes.")
    python: Text | None = Field(None, description="The interpreter. null: the system's, or else megarl's own.")
    allow_unsandboxed: bool = Field(False, description="Where bubblewrap does not work, run the code without it.")
