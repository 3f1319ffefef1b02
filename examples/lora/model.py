from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def build(rank=8):
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    adapters = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=4 * rank,
        target_modules=["c_attn"],
        fan_in_fan_out=True,
    )
    return get_peft_model(base, adapters)
