"""Paragraphs on everyday subjects. A query's similarity to them is what chance alone gives."""

BACKGROUND_TEXTS = (
    "The morning bus leaves the square at ten past seven and follows the river as far as the old "
    "mill. Most of the people on it know each other, and the driver waits if he sees someone "
    "running. In winter the road is often closed above the second bridge, so the last few "
    "villages can only be reached on foot. A new timetable is printed every spring, although very "
    "little in it ever changes.",
    "To make the soup, soften two onions in butter over a low heat, then add the carrots, a pinch "
    "of salt and enough water to cover them. Let it simmer for about half an hour. Some cooks "
    "blend it until it is smooth, while others prefer to leave a few pieces whole. It keeps for "
    "three days in a cold place, and it usually tastes better on the second day than on the "
    "first.",
    "The committee met on Tuesday to review the budget for the coming year. Members agreed that "
    "the cost of repairs had been underestimated, and asked the treasurer to prepare a revised "
    "figure before the next meeting. There was some discussion of whether fees should be raised, "
    "but no decision was taken. The chair thanked the volunteers who had helped during the "
    "summer, and the meeting closed shortly after nine.",
    "A cloud forms when moist air rises and cools until the vapour in it condenses on tiny "
    "particles of dust or salt. The droplets are so small that the gentlest current holds them "
    "up. Only when many thousands have merged do they become heavy enough to fall. This is why a "
    "grey sky can last all day without any rain, and why a sudden shower so often follows a warm "
    "afternoon.",
    "She had not opened the box since the move, and she was surprised by how little she "
    "remembered of what was inside. There were letters, a broken watch, and a photograph of two "
    "children standing beside a boat. For a while she sat on the floor and tried to think who had "
    "taken it. Then the telephone rang, and she put everything back and went downstairs to answer "
    "it.",
    "Before you install the update, save your work and close any other programs. The process "
    "takes a few minutes, and the screen may go dark more than once. If a message asks for your "
    "password, enter the one that you use to sign in. When it has finished, check that your files "
    "and settings are where you left them. You can return to the earlier version from the same "
    "menu within ten days.",
    "Prices rose more slowly in the second half of the year, largely because fuel became cheaper. "
    "Wages kept pace in some industries but not in others, and households on the whole saved less "
    "than before. Several small firms reported that they had put off hiring until demand was "
    "clearer. Analysts disagree about how long this will last, since much depends on trade, on "
    "interest rates and on the weather.",
    "The home side started well and led by two goals at the interval, but tired badly in the last "
    "twenty minutes. Their opponents, who had not won away all season, drew level with a header "
    "from a corner and nearly took the lead a moment later. The coach said afterwards that a draw "
    "was a fair result. Both teams play again on Saturday, and neither has much time to rest.",
    "Little is known about the first people who settled in the valley. They left no writing, and "
    "their houses were built of wood and clay. Later rulers put up a wall and a market, collected "
    "a tax on every cart that passed, and fought a number of short wars with their neighbours. By "
    "the end of the century the main road had moved to the south, and the town slowly lost its "
    "importance.",
    "Most colds get better by themselves within a week or two. Rest, warm drinks and plenty of "
    "sleep are usually all that is needed, and a pharmacist can suggest something for a sore "
    "throat. It is sensible to wash your hands often and to stay away from anyone who is frail. "
    "See a doctor if the symptoms last much longer than expected, or if they suddenly become "
    "worse after starting to improve.",
    "The piece opens with a single quiet note, which is passed from one instrument to another "
    "before any tune can be heard. The middle section is faster and rather playful. Audiences at "
    "the first performances found the ending abrupt, and the composer later wrote a longer one, "
    "though few players use it now. It lasts about eighteen minutes and is often placed at the "
    "start of a concert.",
    "The tenant shall keep the premises clean and in good order, and shall not make any "
    "alteration without the written consent of the owner. Notice under this clause may be given "
    "by hand or by post, and is treated as received on the second working day. If any part of "
    "these terms is found to be invalid, the remainder continues to apply. Nothing here limits a "
    "right that either party has by law.",
    "Herons feed in shallow water, where they stand still for long periods and then strike very "
    "quickly. They eat fish, frogs and now and then a small mammal. Although they hunt alone, "
    "they nest in groups, usually high in the same trees year after year. The young leave after "
    "about two months. A hard winter can reduce their numbers sharply, but the population tends "
    "to recover within a few seasons.",
    "We measured each sample three times and report the average. The two groups did not differ at "
    "the start, and the change over time was small in both. One possible explanation is that the "
    "period of observation was too short; another is that the method was not sensitive enough. "
    "These results should therefore be read with caution. Further work, with more participants "
    "and better controls, would be needed to settle the question.",
    "Thanks for your message, and sorry that it has taken me so long to reply. We would love to "
    "come, but I am not sure yet whether I can get the Friday off. Could you let me know what "
    "time you are thinking of starting? If it helps, we can bring some chairs and something for "
    "dessert. Give my best to everyone, and I will call you at the weekend.",
    "A lever lets a small force move a large load, provided that the force acts through a longer "
    "distance. Gears, pulleys and ramps all make the same exchange. No machine gives out more "
    "energy than is put into it, and in practice some is always lost as heat where surfaces rub "
    "together. Much of the designer's effort goes into reducing that loss, by choosing suitable "
    "materials and keeping the moving parts oiled.",
    "The island is about forty kilometres long, with low hills in the north and a flat, sandy "
    "coast in the south. Its climate is mild, and most of the rain falls between October and "
    "March. Roughly half of the inhabitants live in the one large town. Farming and fishing were "
    "once the only occupations, but today more people work in shops, schools, hotels and the "
    "offices of the local government.",
    "Children learn to count long before they understand what the numbers mean. A teacher can "
    "help by giving them real things to sort, share and compare, and by asking how they reached "
    "an answer. Mistakes are useful, because they show what a pupil is thinking. Lessons that are "
    "short and regular generally work better than long ones, and praise for effort seems to "
    "matter more than marks do.",
    "The painting shows a table near a window, with a jug, a folded cloth and a few pieces of "
    "fruit. Its colours are mostly brown and pale blue. Close up, the brushwork is surprisingly "
    "rough, yet from across the room every surface looks solid. It was bought from the artist's "
    "family by a private collector, and hung in a corridor for many years before anyone thought "
    "of cleaning it.",
    "Plant the seedlings out once the nights are no longer cold, leaving a hand's width between "
    "them. They like a sunny spot and soil that drains well. Water them in the evening, and pull "
    "up weeds while they are still small. Taller kinds may need to be tied to a stick. If you cut "
    "the flowers as they fade, new ones will go on appearing until the end of the summer.",
    "Voters will choose a new council next month, after a campaign that has so far attracted "
    "little attention. The main parties have made similar promises on housing, transport and "
    "public safety, and differ chiefly on how to pay for them. Turnout was below forty per cent "
    "last time. Officials say that more polling stations will be open this year, and that the "
    "count should be complete by the following morning.",
    "What does it mean to keep a promise when the circumstances have changed? One view is that "
    "the words bind us whatever happens, since otherwise nobody could rely on them. Another is "
    "that every promise carries conditions which go without saying. Most of us move between the "
    "two without noticing. The difficulty appears only when someone asks for a rule, and each "
    "rule that we offer turns out to have exceptions.",
    "The jacket is made of a light, hard-wearing fabric and has two outside pockets and one "
    "inside. It comes in black, green or dark red, in five sizes. I have worn mine almost daily "
    "for six months and it still looks new, although the zip was stiff at first. It is not warm "
    "enough for really cold days. For the price, I think it is good value, and I would buy it "
    "again.",
    "On a clear night, far from any town, a few thousand stars can be seen without a telescope. "
    "They seem to turn slowly around a fixed point, because the ground beneath the observer is "
    "turning. The planets wander among them from week to week. Early travellers used these "
    "movements to find their way and to keep track of the seasons, long before anyone knew how "
    "distant the lights really were.",
    "The successful applicant will join a small team and report to the head of the department. "
    "Duties include answering enquiries, keeping records up to date and arranging occasional "
    "events. Previous experience is welcome but not essential, as training will be given. The "
    "post is full time, with some flexibility about hours. Please send a short letter and the "
    "names of two referees by the end of the month.",
    "Languages change all the time, though speakers rarely notice it happening. Words are "
    "borrowed from neighbours, endings wear away, and expressions that once seemed careless "
    "become the normal way of speaking. Spelling tends to lag behind, so it preserves sounds that "
    "vanished centuries ago. When two communities are separated for long enough, their speech "
    "drifts apart until they can no longer understand one another without study.",
    "Turn off the supply before you begin, and put a bucket underneath to catch any drips. Undo "
    "the cover, lift out the worn part and take it with you to the shop, as there are many sizes "
    "that look alike. Fit the new one the same way round, and do not tighten it too much. If the "
    "problem comes back within a few days, it is best to call someone qualified.",
    "He was born in a small port, the third of five children, and left school at fourteen to work "
    "for an uncle. After some years abroad he returned, married, and started a business of his "
    "own, which failed twice before it prospered. Friends described him as patient and somewhat "
    "shy. He retired early, wrote a book of memories that was never published, and died at home "
    "at the age of eighty-one.",
    "The film follows two strangers who are stranded overnight at a station and decide to walk "
    "into the city. Not much happens, and that is part of its charm. The actors are excellent, "
    "the dialogue is often funny, and the streets have seldom looked so good. It loses its way in "
    "the final half hour, when a needless secret is revealed, but by then most viewers will have "
    "been won over.",
    "Any whole number greater than one can be written as a product of primes in exactly one way, "
    "apart from the order. To find the factors, divide by the smallest prime that goes in evenly, "
    "and repeat with what is left. For small numbers this takes a moment with pencil and paper. "
    "The work grows quickly with the number of digits, however, and for very large ones no fast "
    "method is known.",
    "The festival is held on the first weekend after the harvest. Families decorate their doors, "
    "visit the graves of their relatives and share a meal that takes most of the day to prepare. "
    "In the evening there is a procession with drums and lanterns, followed by dancing. Its "
    "origin is uncertain, and the customs vary from one district to the next, but people who have "
    "moved away still try to come home for it.",
    "Goods arrive at the back of the building, where they are counted, labelled and placed on "
    "shelves. When an order comes in, a worker collects the items and passes them to the packing "
    "area. Most parcels leave the same afternoon. Glass, paper and metal are separated for "
    "recycling, and whatever is damaged goes back to the supplier. Twice a year everything stops "
    "for a day so that the stock can be checked.",
)
