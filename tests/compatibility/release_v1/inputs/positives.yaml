events: events.csv.gz
user: user_id
item: item_id
time: timestamp
negatives: 2
calendar: false
max_vocabulary: 40
min_user_events: 3
