"""Train each job of a JSON file. A job is a working folder for each rank, and the arguments."""

import json
import os
import sys
from pathlib import Path

from tests.helpers.running import trainer_for

if __name__ == "__main__":
    for folders, arguments in json.loads(Path(sys.argv[1]).read_text()):
        os.chdir(folders[int(os.environ["RANK"])])
        with trainer_for(arguments) as trainer:
            trainer.run()
