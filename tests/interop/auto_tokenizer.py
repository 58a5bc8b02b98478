"""Asking AutoTokenizer about a folder, in this process or in one with another transformers."""

import json
import os
import subprocess
import sys

import transformers


def ask(folder, texts=(), chats=()):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True)
    ids = [tokenizer(text)["input_ids"] for text in texts]
    return {
        "ids": ids,
        "decoded": [tokenizer.decode(each, skip_special_tokens=True) for each in ids],
        "chats": [
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            for chat in chats
        ],
        "inputs": list(tokenizer("a")),
        "size": len(tokenizer),
        "bos": tokenizer.bos_token_id,
        "eos": tokenizer.eos_token_id,
        "added": tokenizer.get_added_vocab(),
    }


class Other:
    """`ask`, with the packages of another folder first on the path."""

    def __init__(self, packages):
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | {"PYTHONPATH": str(packages), "USE_TORCH": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.version = self.process.stdout.readline().strip()

    def ask(self, folder, texts=(), chats=()):
        print(json.dumps([str(folder), texts, chats]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    print(transformers.__version__, file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(ask(*json.loads(line))), file=replies, flush=True)
