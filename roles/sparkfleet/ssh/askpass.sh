#!/bin/sh
# ssh runs this with a question. It passes that to the controller, and prints the answer.
exec "$SPARKFLEET_PYTHON" -I -S -c '
import json, os, socket, sys

question = {"text": sys.argv[1], "kind": os.environ.get("SSH_ASKPASS_PROMPT", ""), "asker": os.getppid()}
with socket.socket(socket.AF_UNIX) as controller:
    controller.connect(os.environ["SPARKFLEET_ASKPASS"])
    controller.sendall(json.dumps(question).encode() + b"\n")
    answer = controller.makefile("rb").read()
sys.stdout.buffer.write(answer)
sys.exit(0 if answer else 1)
' "$1"
