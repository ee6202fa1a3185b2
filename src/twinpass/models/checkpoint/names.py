"""The names of the files, other than weights, in the folder of a model or an adapter."""

MODEL_CONFIG = "config.json"
TEXT_CONFIG = "text_config"  # the entry of a multimodal model's config that holds its text model's
QUANTIZATION_CONFIG = "quantization_config"  # the entry of a config that says how the weights are quantised
GPTQ_CONFIG = "quantize_config.json"  # where AutoGPTQ says that instead
AUTOGPTQ_FILES = "gptq_model*.safetensors"  # AutoGPTQ names its one file after the bits and the group size
AWQ_CONFIG = "quant_config.json"  # where early versions of AutoAWQ said how the weights are quantised
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
TEMPLATES_FOLDER = "additional_chat_templates"  # with a .jinja file for each named template
PROCESSOR_TEMPLATE = "chat_template.json"  # where older multimodal models keep their chat template
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
WORLD_VOCABULARY = "rwkv_vocab_v20230424.txt"

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # transformers needs one of these
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    CHAT_TEMPLATE_FILE,
    WORLD_VOCABULARY,
)
TOKENIZER_PATTERNS = (*TOKENIZER_FILES, f"{TEMPLATES_FOLDER}/*.jinja")
