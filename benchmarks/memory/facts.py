"""The facts that are planted in small talk. A model wrote and labelled them all.

`CHECK` was written before the code that chooses sentences, and nothing is tuned on it: do not look
at which of its facts are missed. The same model wrote both sets and that code, so they share its
idea of how people state things.
"""

from typing import NamedTuple


class Fact(NamedTuple):
    kind: str
    said: str
    question: str
    answer: str
    """A pattern that a right answer matches."""
    correction: str = ""
    """Said some time later. The answer is then the corrected one."""


NAMED, NUMBER, PLAIN, RULE, CORRECTED = "name", "number", "plain", "instruction", "corrected"

# fmt: off
CHECK = [
    Fact(NAMED, "My landlord is called Mr Okonkwo.", "What is my landlord called?", "okonkwo"),
    Fact(NUMBER, "The gate code at the allotment is 7305.", "What is the gate code at the allotment?", "7305"),
    Fact(PLAIN, "I can't eat shellfish, it brings me out in a rash.", "Which food gives me a rash?", "shellfish"),
    Fact(CORRECTED, "My driving test is on a Tuesday.", "On which day of the week is my driving test?", "friday", "They've rescheduled the driving test, it's on Friday now."),
    Fact(RULE, "When you give me recipes, use grams rather than cups.", "Which unit should you use in recipes for me?", "gram"),
    Fact(PLAIN, "We hide the spare key under the watering can.", "Where do we hide the spare key?", "watering can"),
    Fact(NAMED, "Oh, and our tortoise is named Biscuit!", "What is our tortoise named?", "biscuit"),
    Fact(NUMBER, "I've only got 850 pounds to spend on the boiler.", "How much can I spend on the boiler?", "850"),
    Fact(CORRECTED, "We're painting the hallway green.", "What colour are we painting the hallway?", "yellow", "Scrap the green, the hallway will be yellow."),
    Fact(PLAIN, "my brother works nights as a paramedic", "What is my brother's job?", "paramedic"),

    Fact(NAMED, "I bank with Triodos these days.", "Which bank do I use?", "triodos"),
    Fact(NUMBER, "Our flight leaves from gate 42 at 6:15.", "Which gate does our flight leave from?", "42"),
    Fact(PLAIN, "I'm deaf in my left ear.", "In which ear am I deaf?", "left"),
    Fact(CORRECTED, "The reunion will be held in Leeds.", "Where will the reunion be held?", "york", "I got that wrong earlier: the reunion is in York, not Leeds."),
    Fact(RULE, "Don't suggest anything that involves driving, I have no licence.", "What should your suggestions not involve?", "driv"),
    Fact(PLAIN, "The passports are in the bottom drawer of the wardrobe.", "Where are the passports?", "drawer|wardrobe"),
    Fact(NAMED, "Dr Lindqvist is the one who looks after my knee.", "Which doctor looks after my knee?", "lindqvist"),
    Fact(NUMBER, "My niece turns eleven in the spring.", "How old will my niece be in the spring?", "eleven|11"),
    Fact(CORRECTED, "I take 20 mg of the blood pressure tablets.", "What dose of the blood pressure tablets do I take?", "40", "The doctor has doubled my tablets to 40 mg."),
    Fact(RULE, "Call me Captain from here on!", "What should you call me?", "captain"),

    Fact(NAMED, "The wifi network at the cabin is HeronNest.", "What is the wifi network at the cabin?", "heronnest"),
    Fact(NUMBER, "I wear size 44 boots.", "What size of boots do I wear?", "44"),
    Fact(PLAIN, "Grandad was a lighthouse keeper before he retired.", "What was my grandad's job?", "lighthouse"),
    Fact(CORRECTED, "Priya is picking me up from the station.", "Who is picking me up from the station?", "marek", "Priya can't make it, so Marek will fetch me from the station."),
    Fact(RULE, "Keep spoilers out of anything you tell me about films.", "What should you leave out when you tell me about films?", "spoiler"),
    Fact(PLAIN, "Our cellar floods whenever it rains hard.", "What happens to our cellar in hard rain?", "flood"),
    Fact(NAMED, "i grew up in tromsø, right by the harbour", "Where did I grow up?", "troms"),
    Fact(NUMBER, "The lease runs out on 31 August.", "When does the lease run out?", "31|august"),
    Fact(CORRECTED, "I've ordered the salmon for the banquet.", "What have I ordered for the banquet?", "risotto", "In the end I swapped the salmon for the risotto."),
    Fact(PLAIN, "Horses terrify me, ever since one kicked me!", "Which animals terrify me?", "horse"),
]

TUNING = [
    Fact(NAMED, "My manager's name is Ingrid Halloran.", "What is my manager's name?", "ingrid"),
    Fact(NUMBER, "My locker number is 218.", "What is my locker number?", "218"),
    Fact(PLAIN, "I'm allergic to penicillin.", "What am I allergic to?", "penicillin"),
    Fact(CORRECTED, "The inspection is on Monday.", "When is the inspection?", "thursday", "Actually, the inspection has moved to Thursday."),
    Fact(RULE, "Always answer in British spelling.", "Which spelling should you use?", "british"),
    Fact(PLAIN, "I left the bike behind the bakery.", "Where did I leave the bike?", "bakery"),
    Fact(NAMED, "We just adopted a greyhound called Pixel!", "What is our greyhound called?", "pixel"),
    Fact(NUMBER, "Rent went up to 1,140 a month.", "How much is the rent?", "1,?140"),
    Fact(CORRECTED, "I'm bringing lasagne to the potluck.", "What am I bringing to the potluck?", "curry", "Forget the lasagne, I'll do a curry."),
    Fact(PLAIN, "my wife teaches chemistry at the college", "What does my wife teach?", "chemistry"),

    Fact(NAMED, "The car is a silver Skoda.", "What make is the car?", "skoda"),
    Fact(NUMBER, "There will be fourteen guests at the dinner.", "How many guests will be at the dinner?", "fourteen|14"),
    Fact(PLAIN, "I don't drink alcohol.", "What don't I drink?", "alcohol"),
    Fact(CORRECTED, "Send the parcel to 12 Alder Road.", "Where should the parcel go?", "birch", "Sorry, wrong address, the parcel should go to 9 Birch Lane."),
    Fact(RULE, "No bullet points in your replies, please.", "What should your replies not have?", "bullet"),
    Fact(PLAIN, "The fuse box is behind the coats in the porch.", "Where is the fuse box?", "coats|porch"),
    Fact(NAMED, "Tomasz owes me for the concert tickets.", "Who owes me for the tickets?", "tomasz"),
    Fact(NUMBER, "I have to be at the clinic by 8:40.", "When must I be at the clinic?", "8:40"),
    Fact(CORRECTED, "Our room is on the third floor.", "Which floor is our room on?", "ground", "The hotel put us on the ground floor after all."),
    Fact(RULE, "Talk to me like I'm a beginner when it comes to taxes!", "How should you explain taxes?", "beginner"),

    Fact(NAMED, "my thesis supervisor is professor adeyemi", "Who supervises my thesis?", "adeyemi"),
    Fact(NUMBER, "The booking reference was QX7-22B.", "What is the booking reference?", "qx7"),
    Fact(PLAIN, "Mum uses a wheelchair, so stairs are out.", "What does my mum use?", "wheelchair"),
    Fact(CORRECTED, "I play the cello in the orchestra.", "What do I play in the orchestra?", "viola", "I said cello before but I meant viola."),
    Fact(RULE, "Avoid mentioning my ex when we chat.", "Whom should you not mention?", r"\bex\b"),
    Fact(PLAIN, "The neighbours keep bees on their roof.", "What do the neighbours keep?", "bees"),
    Fact(NAMED, "We moved to Ghent after the wedding.", "Where did we move?", "ghent"),
    Fact(NUMBER, "The twins were born in 2019.", "When were the twins born?", "2019"),
    Fact(CORRECTED, "The plumber charges 60 an hour.", "What does the plumber charge?", "75", "Turns out the plumber wants 75."),
    Fact(PLAIN, "Coriander tastes like soap to me!", "What tastes like soap to me?", "coriander"),
]
# fmt: on
