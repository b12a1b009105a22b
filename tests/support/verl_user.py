"""A project that was written for verl, with its import lines changed."""

FILES = {
    "shop/__init__.py": "",
    "shop/prices.py": "PRICES = {'tea': 4}",
    "shop/classes.py": """
from uuid import uuid4
from megarl.verl import BaseInteraction, BaseTool, OpenAIFunctionToolSchema, ToolResponse, rollout_trace_op
from .prices import PRICES

class PriceTool(BaseTool):
    def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
        super().__init__(config, tool_schema)
        self._instances = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id = instance_id or str(uuid4())
        self._instances[instance_id] = kwargs["create_kwargs"].get("tax", 0)
        return instance_id, ToolResponse()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        price = PRICES[parameters["item"]] + self._instances[instance_id]
        text = f"{price} {self.config['currency']}, {len(self._instances)} open"
        return ToolResponse(text=text), await self.calc_reward(instance_id), {"price": price, "note": "text"}

    async def calc_reward(self, instance_id, **kwargs):
        return 0.25

    async def release(self, instance_id, **kwargs):
        del self._instances[instance_id]

class CustomerInteraction(BaseInteraction):
    def __init__(self, config):
        super().__init__(config)
        self._truths = {}

    async def start_interaction(self, instance_id=None, ground_truth=None, **kwargs):
        self._truths[instance_id] = ground_truth
        return instance_id

    async def generate_response(self, instance_id, messages, **kwargs):
        right = self._truths[instance_id] == messages[-1]["content"]
        return right, f"{self.config['doubt']} {len(self._truths)}", 1.0 if right else -0.5, {}

    async def finalize_interaction(self, instance_id, **kwargs):
        del self._truths[instance_id]
""",
    "config/tools.yaml": """
tools:
  - class_name: "shop.classes.PriceTool"
    config: {type: native, currency: "${oc.env:SHOP_CURRENCY,EUR}"}
    tool_schema:
      type: function
      function:
        name: price
        description: cost
        parameters: {type: object, properties: {item: {type: string}}, required: [item]}
""",
    "config/users.yaml": "interaction:\n  - {class_name: shop.classes.CustomerInteraction, config: {doubt: again}}",
    "reward.py": """
async def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
    sums = {name: sum(extra_info[name]) for name in ("turn_scores", "tool_rewards")}
    return {"score": scale * (sum(map(ord, solution_str)) % 2), "num_turns": extra_info["num_turns"], **sums}
""",
}
MULTI_TURN = [
    f"actor_rollout_ref.rollout.multi_turn.{setting}"
    for setting in ("enable=True", "tool_config_path=config/tools.yaml", "interaction_config_path=config/users.yaml")
]


def save(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
