"""Private things, in the forms in which they turn up. The engine's lines follow vLLM 0.35.0's formats."""

API_KEY = "plum-otter-7731"
ENV_SECRET = "walrus-teacup-19"
PLAIN_VARIABLE = "acme-warehouse-bucket"  # under a name that does not say that it is private
WIFI_NAME, WIFI_PASSWORD = "Hobbit Hole 5G", "second breakfast 11"
SERIAL = "1983925017704"
HOSTNAME = "gandalf"
PROMPT = "my biopsy came back"
ANSWER = "ask your oncologist"
TOKEN_IDS = "48213, 9911, 70452, 3318, 20977, 61"

SETTINGS = {
    "sparkfleet_api_key": API_KEY,
    "sparkfleet_hub_token": "heron-button-5520",
    "sparkfleet_hub_endpoint": "https://mirror.shire.example/hub",
    "sparkfleet_engine_env": {
        "WANDB_API_KEY": ENV_SECRET,
        "UPLOAD_TO": PLAIN_VARIABLE,
        "HTTPS_PROXY": "http://frodo:ring-bearer-3@proxy.shire.example:3128",
        "NCCL_DEBUG": "WARN",
    },
    "sparkfleet_engine_args": [
        "--max-num-seqs=7",
        '--default-chat-template-kwargs={"persona": "You work for Initech", "enable_thinking": false}',
        "--download-dir=/home/bilbo/private-models",
    ],
}
IN_SETTINGS = [
    API_KEY,
    ENV_SECRET,
    PLAIN_VARIABLE,
    "heron-button",
    "shire.example",
    "frodo",
    "ring-bearer",
    "Initech",
    "bilbo",
]

_API = "(APIServer pid=41) {} 06-01 10:00:00 [{}:60] "
_CORE = "(EngineCore pid=57) ERROR 06-01 10:00:09 [{}:81] "
REQUEST_LOG = _API.format("INFO", "request_logger.py")
SERVING = _API.format("ERROR", "serving.py")
DUMP, CRASH = _CORE.format("dump_input.py"), _CORE.format("core.py")
STARTING = [
    _API.format("INFO", "utils.py") + f"non-default args: {{'api_key': ['{API_KEY}'], 'max_num_seqs': 7}}",
    f"the key is {API_KEY}, uploads use {ENV_SECRET} and go to {PLAIN_VARIABLE}",
    f"{HOSTNAME}:315:315 [0] NCCL INFO NET/IB : Using [0]rocep1s0f1:1/RoCE [RO]; OOB enP7s7:192.168.7.23<0>",
    '  File "/home/bilbo/vllm/worker.py", line 9, in load',
    "OSError: cannot reach https://sam:taters-2024@git.shire.example/bilbo/fork?ref=mine as bilbo",
]
REQUESTS = [
    "(APIServer pid=41) INFO:     Application startup complete.",
    _API.format("DEBUG", "request_logger.py")
    + f"Request cmpl-1 details: prompt: '{PROMPT}', prompt_token_ids: [{TOKEN_IDS}].",
    REQUEST_LOG + f"Received request cmpl-1: params: SamplingParams(stop=['{PROMPT}']), lora_request: None.",
    REQUEST_LOG + f'Request cmpl-1 JSON body: {{"messages":[{{"role":"user","content":"{PROMPT}"}}]}}',
    REQUEST_LOG + f"Generated response cmpl-1: output: '{ANSWER}', finish_reason: stop",
    _API.format("INFO", "log_response.py") + f"response_body={{{ANSWER}}}",
    '(APIServer pid=41) INFO:     203.0.113.77:50122 - "GET /v1/models?q=biopsy HTTP/1.1" 200 OK',
    SERVING + "Traceback (most recent call last):",
    SERVING + '  File "/opt/vllm/renderers/hf.py", line 480, in apply',
    SERVING + "    return template.render(messages)",
    SERVING + f"ValueError: cannot render {PROMPT}",
    SERVING + f"    and then {PROMPT}",
    f"{PROMPT} on a line of its own",
    f"systemd[1]: Started {PROMPT}",
    DUMP + "Dumping scheduler output for model execution: SchedulerOutput(scheduled_new_reqs=[NewRequestData("
    f"req_id=cmpl-1,prompt_token_ids=[{TOKEN_IDS}],sampling_params=SamplingParams(stop=['{PROMPT}']))],"
    f"scheduled_spec_decode_tokens={{cmpl-1: [{TOKEN_IDS}]}})",
    CRASH + f"RuntimeError: the grammar does not take {PROMPT}",
    CRASH + f"KeyError: '{PROMPT}'",
    CRASH + f"AssertionError: cannot place [{TOKEN_IDS}]",
    CRASH + "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
]
IN_REQUESTS = ["biopsy", "oncologist", "48213", "70452", "203.0.113.77"]

KERNEL = [
    "mlx5_core 0000:01:00.0: firmware version: 28.45.4028",
    "NVRM: Xid (PCI:000f:01:00): 79, GPU-8f6b2c1e-55aa-4c3d-9e21-0a1b2c3d4e5f has fallen off the bus",
    "wlP9s9: authenticate with 3c:37:86:5e:a1:b2",
    "r8152 2-1:1.0 enx3c37865ea1b3: renamed from eth1",
    "usb 2-1: SerialNumber: ZX81QL4400",
    "[UFW BLOCK] IN=enP7s7 SRC=2a02:8109:b6c0:41::77 DST=fe80::4ebb:47ff:fe2c:9d01 LEN=72",
    f"DMI: NVIDIA DGX Spark {SERIAL}",
]
BUILD = [
    "Installed nvidia-cublas==13.0.1.4, nvidia-curand==10.4.0.35 and nvidia-cufft 12.0.0.61",
    "nvidia-smi and /usr/lib/nvidia are as they were on this spark, says nvidia@nas.shire.example",
    "copying /home/nvidia/models and /home/spark/models for Bilbo Baggins",
    f"netplan: {WIFI_NAME} takes {WIFI_PASSWORD}",
    "export OTHER_TOKEN=lantern-fig-88; curl -H 'Authorization: Bearer mango-cloud-41' printer.lan",
]
IN_LOGS = [
    SERIAL,
    HOSTNAME,
    "Hobbit",
    "breakfast",
    "Baggins",
    "taters",
    "192.168.7.23",
    "8f6b2c1e",
    "3c:37:86",
    "3c37865e",
    "ZX81QL4400",
    "2a02:8109",
    "4ebb:47ff",
    "/home/nvidia",
    "/home/spark",
    "nvidia@",
    "lantern-fig",
    "mango-cloud",
    "printer.lan",
]
WIFI = f"""\
network:
  version: 2
  wifis:
    wlP9s9:
      dhcp4: true
      access-points:
        "{WIFI_NAME}":
          auth:
            key-management: psk
            password: "{WIFI_PASSWORD}"
"""
