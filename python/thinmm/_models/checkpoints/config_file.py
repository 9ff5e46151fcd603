"""Reading a model's config through transformers."""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig

_MAX_BYTES = 100_000_000


def read_config(name: str, **options: Any) -> Any:
    """`name` is on the Hub, a folder or a config.json. `options` are AutoConfig's."""
    path = Path(name, options.get("subfolder", ""), "config.json")
    path = Path(name) if Path(name).is_file() else path
    if options.get("trust_remote_code") or not path.is_file():  # Its code lies beside the file.
        return AutoConfig.from_pretrained(name, **options)
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is too large to be a config")
    with tempfile.TemporaryDirectory() as folder:
        # json.loads reads past a byte-order mark, and transformers does not.
        Path(folder, "config.json").write_text(json.dumps(json.loads(path.read_bytes())))
        return AutoConfig.from_pretrained(folder, **options | {"subfolder": ""})
