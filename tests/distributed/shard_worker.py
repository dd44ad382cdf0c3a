"""Train each job of a JSON file. A job is a working folder for each rank, and the arguments."""

import json
import os
import sys
from pathlib import Path

from rlhf.models.export import model_files
from tests.helpers.running import trainer_for

if __name__ == "__main__":
    model_files._FILE_BYTES = 50_000  # so that the ranks take turns at writing a tiny model
    for folders, arguments in json.loads(Path(sys.argv[1]).read_text()):
        os.chdir(folders[int(os.environ["RANK"])])
        with trainer_for(arguments) as trainer:
            trainer.run()
