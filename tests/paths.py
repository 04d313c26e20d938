from pathlib import Path

REFERENCE = Path(__file__).parent / "reference"
FACES = REFERENCE / "faces"
FOLDERS = REFERENCE / "folders"
