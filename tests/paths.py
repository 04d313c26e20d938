from pathlib import Path

ROOT = Path(__file__).parents[1]
REFERENCE = Path(__file__).parent / "reference"
EXPORTS = REFERENCE / "exports"
FACES = REFERENCE / "faces"
FOLDERS = REFERENCE / "folders"
