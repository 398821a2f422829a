"""What search knows of English, besides its stemmer."""

_STOP_WORDS = """
    a about after all also am an and any are as at be because been before being between both but by
    can could did do does doing during each for from had has have having he her here hers him his
    how i if in into is it its just me might more most must my of on or other our ours shall she
    should so some such than that the their theirs them then there these they this those through to
    too us very was we were what when where which while who whom whose why will with would you your
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())

_IRREGULAR = """
    become/became begin/began/begun break/broke/broken bring/brought build/built buy/bought
    catch/caught choose/chose/chosen come/came deal/dealt draw/drew/drawn drink/drank/drunk
    drive/drove/driven eat/ate/eaten fall/fell/fallen feed/fed feel/felt fight/fought find/found
    fly/flew/flown forget/forgot/forgotten freeze/froze/frozen get/got/gotten give/gave/given
    go/goes/went/gone grow/grew/grown hang/hung hear/heard hide/hid/hidden hold/held keep/kept
    know/knew/known lead/led leave/left lend/lent lose/lost make/made mean/meant meet/met pay/paid
    ride/rode/ridden rise/rose/risen run/ran say/said see/saw/seen sell/sold send/sent shoot/shot
    show/shown sing/sang/sung sit/sat sleep/slept speak/spoke/spoken spend/spent stand/stood
    steal/stole/stolen stick/stuck swim/swam/swum take/took/taken teach/taught tell/told
    think/thought throw/threw/thrown understand/understood wake/woke/woken wear/wore/worn win/won
    write/wrote/written child/children foot/feet index/indices man/men mouse/mice person/people
    tooth/teeth woman/women
"""
FORMS = {form: word.split("/") for word in _IRREGULAR.split() for form in word.split("/")}
"""The forms of a word that no stemmer joins. "When did I buy it?" should find "I bought it"."""
