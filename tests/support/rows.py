from megarl.data.files.columns import Columns
from megarl.data.files.sources import find_files
from megarl.data.rows import rows_of


def read_rows(sources, columns=None, split="train"):
    return [row for source in sources for row in rows_of(find_files(source, split), columns or Columns())]
