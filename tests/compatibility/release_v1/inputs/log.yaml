name: shop
events: events.csv.gz
user: user_id
item: item_id
time: timestamp
time_zone: Europe/Berlin
samples: {column: event, equals: view}
labels:
  click: clicked
  liked: {column: rating, at_least: 4, given: click, weight: 2}
  buy: {column: event, equals: purchase, within: 24h}
weight: sample_weight
production_score: pctr
context_fields: [device, {column: position, type: category}]
user_table: {files: users.csv, key: id}
user_fields: [age, country]
item_table: items.csv
item_fields: [category, price, {column: tags, type: list, separator: "|", keep: 3}]
split_dates: [2024-05-22, 2024-05-27]
min_count: 2
