# The classes of the signs in two public data sets, as `outside_signs.py` scores them. They are model-labelled: a
# language model read them from contact sheets. The images and the boxes are the data sets' own, and are not here.
#
# `classes` renames a data set's classes, and `boxes` overrides that for single boxes, each as IMAGE or IMAGE/BOX_INDEX.
# A name that GTSRB lacks is a sign of an unknown kind. `Ignored` is for what is illegible or is not a sign.

# Kaggle's "Road Sign Detection" (andrewmvd), as in github.com/MuratOzc/traffic-sign-recognition-using-deep-learning.
# IMAGE is the number in roadNUMBER.png.
kaggle:
  classes: {stop: Stop, crosswalk: Unknown, trafficlight: Ignored}
  boxes:
    Speed limit (5km/h): >-
      163 177 317 323 173 184 208 209 159 458 457 565 456 566 567 169 568 569 570 571 455 197 198 199 162 302/1 454 182
    Speed limit (10km/h): >-
      102
    Speed limit (15km/h): >-
      110
    Speed limit (30km/h): >-
      293 283 265 365 274 523 680 525 524 528 526 679 522 527 296 367 358 678 376 529 364 677 360 371 120
    Speed limit (40km/h): >-
      285 285/1 292/2 218 874/1 105 121 101 312 305 107 113 378 357 363 574 311 342 279 337 686 558 332 349 329 318/1
      294 345 536 573/1 785 549 557 328 685 350 269 326 726 299 351 535 548/1 188 338 556 661 259 375 564/1 784 313 572
      612 192 196 553 201 286 309 362 534/2 552 260 725 555 684 263 290 316 348 340 346 563 372 327 333 660 277 551 670
      783 253 331 264 533 314 344 547 550 611 256 355 554 724 875/1 284 301 369 683 175 562/1 161 325 361 368 619 532/3
      203 659 255 320 202 254 546/2 561 610 682 310 370 782/1 287 291 322 343 543 271 545 723 174 280 319 542 281 330
      874 321 336 578/1 266 541 560/1 658/1 669/1 258 308 373 577 722 540 544/2 575 576/1 681 267 559 157 539 873/1 261
      273 288 377 609 657/1 781 282 315/1 538 618 109 672 721 872 298 304 537 191 297 341 668 211 268 608 656/1 780 359
      720 262 347 655/1 871 206 314/1 316/1 617 719 531 654 667 181 207 276 210 616 653 172 257 652 671 295 615 287/1
      875
    Speed limit (50km/h): >-
      651 640/1 649 773 646 648 774 639/1 644 645 650 100 217 643 622 621 216 103 629 627 620 108 626 647 772 623 625
      624 114 628 638/1
    Speed limit (60km/h): >-
      663 863 450 870 449 664 653/1 447 652/1 658/2 869 657 867 865 655 775 778 666 654/1 665 662 451 656/2 866 868 779
      864/1 448 613 777 776 224 607 614 106 452 453
    Speed limit (70km/h): >-
      213 118 212 215 104 214 115 379 638 386 384 385 334 381 642 383 335 366 382 641 639 380 352 640
    Speed limit (80km/h): >-
      240 480 244 119 479 239 768 225 231 518 769 230 520 222 496 486 469 514 604 519 229 226 498 505 858 515 245 228
      242 843 501 478 512 499 586 846/2 861 517 477 243 838 502 845 246 849 600 497 241 223 513 601 591 521 466 516 594
      506 476 859 852 500 839 584 491 468 460/2 854 832 844 489 503 587 509 593 511 837 227 862 596 850 836 853 530 602
      603 494 508 834 475 467 841 588 492 510 459 487 473 840 605 828 598/1 847 507 465/2 830 770 860 842 504 848 606
      461 488 855 485 484 851 833 585 474 857 463 597 462/2 831 592 589 481 856 599 595 464/1 490 771 827 493 470 483
      835 829 471 590 482 472
    Speed limit (90km/h): >-
      428 818 404 427 795 421 436 441 426 812 446 391 403 420 794 435 440 431 425 390 445 811 789 439 419 430 434 793
      424 418 444 389 438 788 423 810 815 429 433 443 792 437 402 417 388 814 787 791 809 387 442 786 813 790 432 808
      422 807 793/1 794/1 792/1
    Speed limit (100km/h): >-
      734/1 232 240/1 407 709/1 243/1 230/1 244/1 748 234 233 396 761 742/1 250 252 717 249 745 409 231/1 235/1 397
      242/1 229/1 694/1 395 706/1 237 251 247/1 226/1 393 747/1 408 236 704/1 750 241/1 401 749 716/1 392 705/1 394 796
      755 406 228/1 405 221 410 744/1 718 803 710/1 117 746/1 398 238 245/1 762 799 729/1 743/1 728 713 416 219 220 765
      702/1 415 727 411 711/1 735/1 248/1 413 708/1 804 412 730 400 732/1 801 806 715 797 798 737/1 698/1 414 701/1 752
      731/1 800 736/1 802 700/1 707/1 695/1 767 696/1 754 738 757 399 753 739/1 805 712/1 714/1 758 227/1 693/1 741
      733/1 692/1 760 740/1 691 759 699/1 690/1 766 703/1 689/1 688 751 697/1 687 756 764 763
    Speed limit (110km/h): >-
      111
    Speed limit (120km/h): >-
      235 748/1 112 234/1 232/1 236/1 709 248 715/1 694 693 237/1 247 718/1 238/1 716 692 743 711 750/1 742 691/1 690
      713/1 752/1 233/1 753/1 717/1 710 746 731 712 744 695 704 727/1 732 749/1 745/1 729 714 751/1 735 688/1 702 730/1
      728/1 689 734 754/1 703 733 740 747 739 701 706 696 687/1 697 708 698 736 741/1 738/1 707 705 700 699 737
    Speed limit (130km/h): >-
      116
    Ignored: >-
      674/1 791/1 873 675 817 353 292 816 321/2 790/1

# github.com/Mar0u/ai-recognition-road-signs. IMAGE is the start of the file name. A Polish sign has GTSRB's class if
# it has the same shape and meaning, even where its plate is yellow and the German one is white.
polish:
  classes:
    droga_z_pierwszenstwem: Priority road
    dzieci: Unknown
    jednokierunkowa: Unknown
    koniec_pierwszenstwa: Unknown
    ograniczenie_tonazu: Unknown
    parking: Unknown
    przejscie_dla_pieszych: Unknown
    przystanek: Unknown
    rondo: Roundabout mandatory
    stop: Stop
    ustap_pierwszenstwa: Yield
    zakaz_postoju: Unknown
    zakaz_ruchu: No vehicles
    zakaz_skretu: Unknown
    zakaz_wjazdu: No entry
    zakaz_zatrzymywania: Unknown
  boxes:
    Speed limit (20km/h): >-
      6d635612
    Speed limit (30km/h): >-
      2563af54/1 674405c5/2 ec2a769e
    Speed limit (40km/h): >-
      313c15ab 8216371c ce28a8fd eae33478 1de85933
    Speed limit (50km/h): >-
      7117f7d8
    Speed limit (70km/h): >-
      c68ca427 b4740904
    Ahead only: >-
      18b24e5f/3 1a75c9fd 1a75c9fd/4 2e8877d6/4 b824ea0b/1 b824ea0b/2 bd2b9c4e edeab648/2 02e3e377/1
    Keep right: >-
      1a75c9fd/1 3b329bf8 3b329bf8/7 481b9e71/1 481b9e71/2 82b57e68/1 b824ea0b/4 bd5c050f/1 de1b0ed6 ec2a769e/3
      f53d4522/10 fef1266a/3 605cbe81
    Turn left ahead: >-
      1a75c9fd/2 4082c6be
    Turn right ahead: >-
      5d50d80f/6 b7ac93a5 d4f32862/1
    Unknown: >-
      3f5585b1 abce6f43/6 d3aba849 e3bd5707
    Beware of ice/snow: >-
      1b238c13 3c96cbe6
    Traffic signals: >-
      307318bc 72b47d35 87e9789f 92583eea abce6f43/2 b649e92d bdec228d c1836e16/2
    Double curve: >-
      dbaab8ba
    General caution: >-
      e5d783bd 5aab7ce0/2 9d5eaf04
    Children crossing: >-
      c1836e16 156e0a61 5aab7ce0/1
    Ignored: >-
      dbaab8ba/2 f9afdcf5/2 8b5b2858/4 f9c8ee51/2
