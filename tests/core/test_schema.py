import dataclasses

import pytest

from tests.support import SCHEMA
from unirank.data.schema import Field
from unirank.errors import UniRankError


def test_schema_rejects_field_named_like_task():
    with pytest.raises(UniRankError, match="'click' is a label"):
        dataclasses.replace(SCHEMA, context=(Field("click", 3),))
