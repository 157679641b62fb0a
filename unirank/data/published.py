"""The schemas of the paper's datasets, for counting parameters and benchmarking without the data."""

from unirank.data.schema import Field, Schema, Task


def _build_fields(sizes: dict[str, int], slots: int = 1) -> tuple[Field, ...]:
    return tuple(Field(name, size, slots) for name, size in sizes.items())


def _build_tasks(*names: str) -> tuple[Task, ...]:
    return tuple(map(Task, names))


_CALENDAR_FIELD_SIZES = {"day_of_week": 8, "is_weekend": 3, "hour": 25}
_KUAIRAND_ONEHOT_SIZES = (4, 9, 52, 1473, 18, 36, 5, 120, 456, 9, 7, 7, 5, 5, 5, 5, 5, 5)

PUBLISHED_SCHEMAS = {
    "kuairand": Schema(
        user=_build_fields(
            {"user_id": 27_286, "user_active_degree": 11, "is_lowactive_period": 3, "is_live_streamer": 4}
            | {"is_video_author": 4, "follow_user_num_range": 10, "fans_user_num_range": 11}
            | {"friend_user_num_range": 9, "register_days_range": 10}
            | {f"onehot_feat{index}": size for index, size in enumerate(_KUAIRAND_ONEHOT_SIZES)}
        ),
        context=_build_fields({"tab": 16} | _CALENDAR_FIELD_SIZES),
        item=_build_fields(
            {"item_id": 32_038_726, "video_type": 4, "primary_tag": 60, "music_type": 8, "duration_bucket": 8}
        ),
        tasks=_build_tasks("is_click", "is_like", "is_follow", "is_comment", "is_forward", "long_view"),
    ),
    "qk-video": Schema(
        user=_build_fields({"user_id": 4_996_177, "gender": 5, "age": 10, "watching_times": 419}),
        context=(),
        item=_build_fields({"item_id": 3_753_437, "video_category": 5}),
        tasks=_build_tasks("click", "follow", "like", "share"),
    ),
    "taac-25": Schema(
        user=_build_fields({"user_id": 7_706_779, "103": 88, "104": 4, "105": 8, "109": 4})
        + _build_fields({"106": 15, "107": 20, "108": 5, "110": 3}, slots=5),
        context=_build_fields(_CALENDAR_FIELD_SIZES),
        item=_build_fields(
            {"item_id": 17_487_677, "100": 7, "101": 54, "102": 173_463, "112": 31, "114": 34, "115": 989, "116": 21}
            | {"117": 559, "118": 1637, "119": 4951, "120": 4046, "121": 5_041_300, "122": 2389}
        ),
        tasks=_build_tasks("is_click", "is_conversion"),
        label_patterns=(0b00, 0b01, 0b11),  # a conversion is also a click
    ),
    "taobao": Schema(
        user=_build_fields(
            {"user_id": 470_571, "cms_segid": 99, "cms_group_id": 15, "final_gender_code": 4, "age_level": 9}
            | {"pvalue_level": 5, "shopping_level": 5, "occupation": 4, "new_user_class_level": 6}
        ),
        context=_build_fields({"pid": 4, "is_weekend": 3, "hour": 25}),
        item=_build_fields(
            {"item_id": 846_812, "cate_id": 6409, "campaign_id": 354_106, "customer_id": 220_826, "brand": 88_145}
            | {"price_bucket": 11}
        ),
        tasks=_build_tasks("is_click", "cart", "fav", "buy"),
    ),
    "merrec": Schema(
        user=_build_fields({"user_id": 1_697_916}),
        context=_build_fields({"session_id": 3_701_837} | _CALENDAR_FIELD_SIZES),
        item=_build_fields(
            {"item_id": 43_817_684, "product_id": 893_620, "price_bucket": 10, "c0_id": 18, "c1_id": 310, "c2_id": 3042}
            | {"brand_id": 19_783, "item_condition_id": 7, "size_id": 356, "shipper_id": 3, "color": 7311}
        ),
        tasks=_build_tasks("Like", "Cart", "Offer", "Checkout", "Purchase"),
    ),
}


def get_published_name(dataset: str) -> str:
    """Return the key of `PUBLISHED_SCHEMAS` for `dataset` or one of its releases, and "kuairand" for any other name."""
    return next((name for name in PUBLISHED_SCHEMAS if dataset.startswith(name)), "kuairand")
